package server

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"
)

// Settings are a server's own configuration parameters, by their usual names,
// such as "max_connections". They override this package's defaults.
type Settings map[string]string

// over returns defaults with s laid over them.
func (s Settings) over(defaults Settings) Settings {
	maps.Copy(defaults, s)
	return defaults
}

// Postgres is a throwaway PostgreSQL server with SCRAM passwords. It does not
// sync to disk unless the "fsync" setting is "on".
type Postgres struct {
	instance
	bin      string
	settings Settings
}

var postgresFolders = []string{
	"/usr/lib/postgresql/*/bin",
	"/usr/pgsql-*/bin",
	"/usr/local/pgsql/bin",
	"/usr/libexec/postgresql*",
	"/opt/homebrew/opt/postgresql*/bin",
	"/usr/local/opt/postgresql*/bin",
	"/Applications/Postgres.app/Contents/Versions/*/bin",
	"/Library/PostgreSQL/*/bin",
	"C:/Program Files/PostgreSQL/*/bin",
}

func findPostgres() (string, error) {
	if os.Getenv(SetEnv) != "" {
		return findInSet("postgresql", "postgres")
	}
	return find("postgres", "postgresql", postgresFolders...)
}

// StartPostgres starts a server and waits until it accepts a login. The error
// matches *NotInstalledError if there is none to start. ctx covers the start
// only; the caller must Close the server.
func StartPostgres(ctx context.Context, settings Settings) (*Postgres, error) {
	// Client-only packages ship initdb too, so look for the server itself. The
	// other programs must be the ones beside it, to be of the same version.
	program, err := findPostgres()
	if err != nil {
		return nil, err
	}
	if program, err = filepath.EvalSymlinks(program); err != nil {
		return nil, err
	}
	return startPostgres(ctx, filepath.Dir(program), rand.Text(), settings, func(p *Postgres) error {
		if err := p.write("password", p.Password); err != nil {
			return err
		}
		return p.run(ctx, []string{
			filepath.Join(p.bin, "initdb"), "--no-sync", "--pgdata", p.path("data"),
			"--username", User, "--pwfile", p.path("password"), "--auth", "scram-sha-256",
			"--encoding", "UTF8", "--locale", "C",
		}, "TZ=UTC")
	})
}

// StartReplica starts a streaming replica with p's data, users and settings.
// The caller must Close it.
func (p *Postgres) StartReplica(ctx context.Context) (*Postgres, error) {
	return startPostgres(ctx, p.bin, p.Password, p.settings, func(r *Postgres) error {
		return r.run(ctx, []string{
			filepath.Join(p.bin, "pg_basebackup"), "--no-sync", "--pgdata", r.path("data"),
			"--host", host, "--port", p.port, "--username", User, "--no-password",
			"--write-recovery-conf", "--checkpoint", "fast",
		}, "PGPASSWORD="+p.Password)
	})
}

// Follow makes a replica follow the server at addr, from where it has got to.
func (p *Postgres) Follow(ctx context.Context, addr string) error {
	host, port, err := net.SplitHostPort(addr)
	if err != nil {
		return err
	}
	conninfo := fmt.Sprintf("host=%s port=%s user=%s password=%s", host, port, User, p.Password)
	if _, err := p.query(ctx, "alter system set primary_conninfo = '"+conninfo+"'"); err != nil {
		return err
	}
	_, err = p.query(ctx, "select pg_reload_conf()")
	return err
}

// Promote makes a replica a primary and waits until it takes writes.
func (p *Postgres) Promote(ctx context.Context) error {
	rows, err := p.query(ctx, "select pg_promote()")
	if err != nil {
		return fmt.Errorf("promoting the replica: %w", err)
	}
	if string(rows[0][0]) != "t" {
		return errors.New("promoting the replica: not done after a minute")
	}
	return nil
}

func (p *Postgres) query(ctx context.Context, query string) ([][][]byte, error) {
	conn, err := pgconn.Connect(ctx, p.DSN())
	if err != nil {
		return nil, err
	}
	defer conn.Close(ctx)
	result := conn.ExecParams(ctx, query, nil, nil, nil, nil).Read()
	return result.Rows, result.Err
}

func startPostgres(ctx context.Context, bin, password string, settings Settings, fill func(*Postgres) error) (*Postgres, error) {
	p := &Postgres{bin: bin, settings: maps.Clone(settings), instance: instance{
		Endpoint:    Endpoint{Protocol: PostgresProtocol, User: User, Password: password, Database: "postgres"},
		name:        "PostgreSQL",
		ping:        pingPostgres,
		stopSignal:  syscall.SIGINT,
		crashSignal: syscall.SIGQUIT,
	}}
	err := p.launch(ctx, "postgres", func() error {
		if err := fill(p); err != nil {
			return err
		}
		p.argv = []string{filepath.Join(bin, "postgres"), "-D", p.path("data"), "-h", host, "-p", p.port}
		return p.configure()
	})
	if err != nil {
		return nil, err
	}
	return p, nil
}

// configure writes the settings to the file, not to the command line, so that
// ALTER SYSTEM can still change them.
func (p *Postgres) configure() error {
	var conf strings.Builder
	quote := strings.NewReplacer(`'`, `''`, `\`, `\\`, "\n", `\n`)
	for name, value := range p.settings.over(Settings{
		"unix_socket_directories": "",
		"fsync":                   "off",
		"full_page_writes":        "off",
		"password_encryption":     "scram-sha-256",
		"shared_buffers":          "64MB",
		"timezone":                "UTC",
	}) {
		fmt.Fprintf(&conf, "%s = '%s'\n", name, quote.Replace(value))
	}
	return p.write(filepath.Join("data", "postgresql.conf"), conf.String())
}

func pingPostgres(ctx context.Context, e Endpoint) error {
	conn, err := pgconn.Connect(ctx, e.DSN())
	if err != nil {
		return err
	}
	return conn.Close(ctx)
}
