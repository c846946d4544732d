package server

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"
	"syscall"
)

// PgBouncerOptions configure a PgBouncer.
type PgBouncerOptions struct {
	// Mode is "session", "transaction" or "statement". Zero means "transaction".
	Mode string
	// PoolSize is the number of backends per database. Zero means 20.
	PoolSize int
	// Settings go in the [pgbouncer] section.
	Settings Settings
}

// PgBouncer is a throwaway PgBouncer. It passes on every database of its
// target. Its user may also open the console, the database "pgbouncer".
type PgBouncer struct{ instance }

// StartPgBouncer starts a PgBouncer in front of target, with target's user and
// password. The error matches *NotInstalledError if there is none to start.
// The caller must Close it.
func StartPgBouncer(ctx context.Context, target Endpoint, opts PgBouncerOptions) (*PgBouncer, error) {
	program, err := find("pgbouncer", "pgbouncer", "/usr/sbin", "/usr/local/sbin", "/opt/homebrew/bin")
	if err != nil {
		return nil, err
	}
	targetHost, targetPort, err := net.SplitHostPort(target.Addr)
	if err != nil {
		return nil, fmt.Errorf("PgBouncer's target: %w", err)
	}
	b := &PgBouncer{instance{
		Endpoint: target,
		name:     "PgBouncer",
		ping: func(ctx context.Context, e Endpoint) error {
			e.Database = "pgbouncer" // the console opens no backend
			return pingPostgres(ctx, e)
		},
		// Which signal waits for clients differs between versions.
		stopSignal:  syscall.SIGKILL,
		crashSignal: syscall.SIGKILL,
	}}
	err = b.launch(ctx, "postgres", func() error {
		quote := strings.NewReplacer(`"`, `""`).Replace
		if err := b.write("users", `"`+quote(target.User)+`" "`+quote(target.Password)+"\"\n"); err != nil {
			return err
		}
		var ini strings.Builder
		fmt.Fprintf(&ini, "[databases]\n* = host=%s port=%s\n[pgbouncer]\n", targetHost, targetPort)
		for name, value := range opts.Settings.over(Settings{
			"listen_addr":       host,
			"listen_port":       b.port,
			"unix_socket_dir":   "",
			"auth_type":         "scram-sha-256",
			"auth_file":         b.path("users"),
			"admin_users":       target.User,
			"pool_mode":         cmp.Or(opts.Mode, "transaction"),
			"default_pool_size": strconv.Itoa(cmp.Or(opts.PoolSize, 20)),
			"max_client_conn":   "500",
			// lib/pq sends this one.
			"ignore_startup_parameters": "extra_float_digits",
		}) {
			fmt.Fprintf(&ini, "%s = %s\n", name, value)
		}
		b.argv = []string{program, b.path("pgbouncer.ini")}
		return b.write("pgbouncer.ini", ini.String())
	})
	if err != nil {
		return nil, err
	}
	return b, nil
}
