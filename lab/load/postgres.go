package load

import (
	"context"
	"database/sql"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
)

// OpenPostgres connects to PostgreSQL, and changes nothing there yet.
func OpenPostgres(ctx context.Context, config *pgxpool.Config) (*Database, error) {
	schema := scratchName()
	control := config.ConnConfig.Copy()
	control.RuntimeParams["application_name"] = "poolgate drill monitor"

	// The seconds are the server's own count, so they leave out the round trip.
	const took = "select date_part('epoch', clock_timestamp() - statement_timestamp()) from pg_sleep({hold}) as {alias}"
	hostPort := net.JoinHostPort(control.Host, strconv.Itoa(int(control.Port)))
	db := &Database{
		Kind: PostgreSQL, Schema: schema, hostPort: hostPort,
		Address: hostPort + "/" + control.Database,
		control: stdlib.OpenDB(*control),
		pgx:     config.Copy(),
		queries: queries{
			sleep:     took,
			lockable:  took + ", " + schema + ".ice",
			hotRow:    "update " + schema + ".hot as {alias} set n = n + 1 where id = {key} returning length(pg_sleep({hold})::text)",
			cpu:       "select count(md5(body)) from " + schema + ".items as {alias} where id < {arg}",
			pointRead: "select n from " + schema + ".items as {alias} where id = {arg}",
			param:     "$1",
			create:    "create schema " + schema,
			drop:      "drop schema if exists " + schema + " cascade",
			prefix:    schema + ".",
		},
	}
	db.engine = postgres{db.control, schema}
	// The name marks the sessions that are the generator's to count and to stop.
	db.pgx.ConnConfig.RuntimeParams["application_name"] = schema
	db.pgx.MinConns, db.pgx.MinIdleConns = 0, 0
	db.pgx.ConnConfig.DialFunc = db.relayed(db.pgx.ConnConfig.DialFunc)
	db.pgx.BeforeConnect = func(context.Context, *pgx.ConnConfig) error {
		db.dials.Add(1)
		return nil
	}
	db.connector = dialCounter{stdlib.GetConnector(*db.pgx.ConnConfig), &db.dials}
	if _, err := db.connect(ctx, "select current_setting('server_version')"); err != nil {
		return nil, err
	}
	db.Version, _, _ = strings.Cut(db.Version, " ")
	return db, nil
}

// pgxConfig returns the config of a pool of the given size.
func (db *Database) pgxConfig(size int) (*pgxpool.Config, error) {
	if db.pgx == nil {
		return nil, fmt.Errorf("pgx works with PostgreSQL, not with %s", db.Kind)
	}
	config := db.pgx.Copy()
	config.MaxConns = int32(size)
	return config, nil
}

type postgres struct {
	control *sql.DB
	schema  string
}

// Workers of a parallel query carry their leader's name, but are no connections.
const ownSessions = " from pg_stat_activity where backend_type = 'client backend' and starts_with(application_name, $1)"

func (p postgres) backends(ctx context.Context) (n int, err error) {
	err = p.control.QueryRowContext(ctx, "select count(*)"+ownSessions, p.schema).Scan(&n)
	return n, err
}

// An idle session is left alone: behind a pooler it may be someone else's next.
func (p postgres) evict(ctx context.Context) error {
	_, err := p.control.ExecContext(ctx, "select pg_terminate_backend(pid)"+ownSessions+" and state = 'active'", p.schema)
	return err
}

func (p postgres) lock(ctx context.Context, d time.Duration) error {
	tx, err := p.control.BeginTx(context.WithoutCancel(ctx), nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // if it fails, the connection goes, and the lock with it
	if _, err := tx.ExecContext(ctx, "lock table "+p.schema+".ice"); err != nil {
		return err
	}
	sleep(ctx, d)
	return nil
}

func (postgres) close() error { return nil }
