package load

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"
)

// OpenMySQL connects to MySQL or MariaDB, and changes nothing there yet.
func OpenMySQL(ctx context.Context, config *mysql.Config) (*Database, error) {
	schema := scratchName()
	config = config.Clone()
	// The driver logs each connection that a deadline cuts off.
	config.Logger = &mysql.NopLogger{}
	control, err := mysql.NewConnector(config)
	if err != nil {
		return nil, err
	}
	// The default schema marks the sessions that are the generator's to count
	// and to stop.
	config.DBName = schema
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, err
	}

	// MySQL reports no error for a sleep that it cuts short; the null makes one.
	const took = "select if(sleep({hold}) = 0, timestampdiff(microsecond, now(6), sysdate(6)) / 1e6, null) as {alias}"
	db := &Database{
		Kind: MySQL, Schema: schema, Address: config.Addr,
		control: sql.OpenDB(control),
		mysql:   config,
		queries: queries{
			sleep:     took,
			lockable:  took + " from ice",
			hotRow:    "update hot as {alias} set n = n + 1 + sleep({hold}) where id = {key}",
			cpu:       "select count(sha2(body, 256)) from items as {alias} where id < {arg}", // MySQL 9.6 has no md5
			pointRead: "select n from items as {alias} where id = {arg}",
			param:     "?",
			create:    "create schema " + schema,
			drop:      "drop schema if exists " + schema,
			prefix:    schema + ".",
		},
	}
	db.engine = mySQL{db.control, schema}
	db.connector = dialCounter{connector, &db.dials}
	if _, err := db.connect(ctx, "select version()"); err != nil {
		return nil, err
	}
	number, flavour, _ := strings.Cut(db.Version, "-")
	if db.Version = number; strings.HasPrefix(flavour, "MariaDB") {
		db.Version += "-MariaDB"
	}
	return db, nil
}

type mySQL struct {
	control *sql.DB
	schema  string
}

const scratchSessions = " from information_schema.processlist where db = ? and id <> connection_id()"

func sessions(ctx context.Context, conn *sql.Conn, schema string) ([]uint64, error) {
	rows, err := conn.QueryContext(ctx, "select id"+scratchSessions, schema)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	var ids []uint64
	for rows.Next() {
		var id uint64
		if err := rows.Scan(&id); err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	return ids, rows.Err()
}

func (m mySQL) backends(ctx context.Context) (n int, err error) {
	err = m.control.QueryRowContext(ctx, "select count(*)"+scratchSessions, m.schema).Scan(&n)
	return n, err
}

func (m mySQL) evict(ctx context.Context) error {
	// The list and the kills share a connection: behind a proxy the same id may
	// mean another session on another server.
	conn, err := m.control.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	ids, err := sessions(ctx, conn, m.schema)
	if err != nil {
		return err
	}
	alreadyGone := &mysql.MySQLError{Number: 1094}
	for _, id := range ids {
		if _, err := conn.ExecContext(ctx, fmt.Sprintf("kill %d", id)); err != nil && !errors.Is(err, alreadyGone) {
			return err
		}
	}
	return nil
}

func (m mySQL) lock(ctx context.Context, d time.Duration) error {
	conn, err := m.control.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := conn.ExecContext(ctx, "lock tables "+m.schema+".ice write"); err != nil {
		return err
	}
	sleep(ctx, d)
	_, err = conn.ExecContext(context.WithoutCancel(ctx), "unlock tables")
	return err
}

func (mySQL) close() error { return nil }
