package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/poolgate/poolgate/e2e/tlstest"
	"github.com/poolgate/poolgate/lab/server"
)

// A backend is a throwaway server, with the variables that lead a suite to it.
type backend struct {
	io.Closer
	env []string
}

// postgresDefaults leads a DSN that names no host or port to the server too.
func postgresDefaults(e server.Endpoint) []string {
	host, port, _ := net.SplitHostPort(e.Addr) // server joined them
	return []string{"PGHOST=" + host, "PGPORT=" + port}
}

func servePgx(ctx context.Context, _ string) (*backend, error) {
	pg, err := server.StartPostgres(ctx, nil)
	if err != nil {
		return nil, err
	}
	return &backend{pg, append(postgresDefaults(pg.Endpoint), "PGX_TEST_DATABASE="+pg.DSN())}, nil
}

func serveMySQL(ctx context.Context, _ string) (*backend, error) {
	certificate, err := tlstest.WriteFile()
	if err != nil {
		return nil, err
	}
	defer os.Remove(certificate)
	// The suite sends large packets and local files, reads connection
	// attributes, and opens as many connections as the server allows.
	m, err := server.StartMariaDB(ctx, server.Settings{
		"max_allowed_packet": "48M", "local_infile": "1", "performance_schema": "on", "max_connections": "50",
		"ssl_cert": certificate, "ssl_key": certificate,
	})
	if err != nil {
		return nil, err
	}
	return &backend{m, []string{
		"MYSQL_TEST_ADDR=" + m.Addr, "MYSQL_TEST_USER=" + m.User, "MYSQL_TEST_PASS=" + m.Password,
		"MYSQL_TEST_DBNAME=" + m.Database, "MYSQL_TEST_CONCURRENT=1",
	}}, nil
}

func servePq(ctx context.Context, dir string) (*backend, error) {
	pg, err := server.StartPostgres(ctx, nil)
	if err != nil {
		return nil, err
	}
	if err := setUpForPq(ctx, pg, dir); err != nil {
		return nil, errors.Join(fmt.Errorf("setting up PostgreSQL: %w", err), pg.Close())
	}
	return &backend{pg, postgresDefaults(pg.Endpoint)}, nil
}

// setUpForPq gives pg the roles, login rules and certificates that lib/pq
// keeps for its test container. Those rules trust everyone, so one goes before
// them that asks the superusers for a password.
func setUpForPq(ctx context.Context, pg *server.Postgres, dir string) error {
	conn, err := pgx.Connect(ctx, pg.DSN())
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	var data string
	if err := conn.QueryRow(ctx, "show data_directory").Scan(&data); err != nil {
		return err
	}

	script, err := os.ReadFile(filepath.Join(dir, "testdata/postgres/docker-entrypoint-initdb.d/20-config.sql"))
	if err != nil {
		return err
	}
	key := filepath.Join(data, "server.key")
	for _, statement := range append(strings.Split(strings.ReplaceAll(string(script), "/ssl2/", ""), ";\n"),
		"create role pqgo login superuser password "+literal(pg.Password),
		"create database pqgo owner pqgo",
		// The server must own its key, so it creates the file.
		"copy (select) to "+literal(key),
	) {
		if _, err := conn.Exec(ctx, statement); err != nil {
			return err
		}
	}

	for name, prefix := range map[string]string{
		"postgres/pg_hba.conf": "host all pqgo," + server.User + " all scram-sha-256\n",
		"ssl/root.crt":         "", "ssl/server.crt": "", "ssl/server.key": "",
	} {
		content, err := os.ReadFile(filepath.Join(dir, "testdata", name))
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(data, filepath.Base(name)), append([]byte(prefix), content...), 0o644); err != nil {
			return err
		}
	}
	if err := os.Chmod(key, 0o600); err != nil {
		return err
	}
	// dir is also the tests' home.
	if err := os.WriteFile(filepath.Join(dir, ".pgpass"), []byte("*:*:*:pqgo:"+pg.Password+"\n"), 0o600); err != nil {
		return err
	}
	return pg.Restart(ctx)
}

func literal(text string) string { return "'" + strings.ReplaceAll(text, "'", "''") + "'" }
