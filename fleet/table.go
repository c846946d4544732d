package fleet

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/dialect"
	"github.com/poolgate/poolgate/internal/virtual"
)

// database is a PostgreSQL or MySQL server, and the way to it.
type database struct {
	open   func() (*sql.DB, error)
	flavor atomic.Pointer[dialect.Flavor]
}

// use runs work on one connection.
func (d *database) use(ctx context.Context, work func(*sql.Conn, *dialect.Flavor) error) error {
	db, err := d.open()
	if err != nil {
		return err
	}
	conn, err := db.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	f := d.flavor.Load()
	if f == nil {
		f, err = dialect.DetectFlavor(ctx, func(ctx context.Context, query string, dest ...any) error {
			return conn.QueryRowContext(ctx, query).Scan(dest...)
		})
		if err != nil && ctx.Err() == nil && dialect.SQLState(err) == "" && dialect.MySQLNumber(err) == 0 &&
			dialect.FailureOf(err) == dialect.FailurePermanent {
			return fmt.Errorf("%w, which must be PostgreSQL, MySQL or MariaDB: %w", errSetup, err)
		}
		if err != nil {
			return err
		}
		d.flavor.Store(f)
	}
	if err = work(conn, f); dialect.KindOf(err) == dialect.ReadOnly {
		// The server was demoted. This discards the connection, so that the next finds the primary.
		_ = conn.Raw(func(any) error { return driver.ErrBadConn })
	}
	return err
}

// Table is a [Store] in the table poolgate_fleet of a PostgreSQL or MySQL
// database, which it creates when it finds none. Each call is a statement of its
// own with no session state, so it works through a pooler in transaction mode.
type Table struct {
	db   *database
	gate *poolgate.Gate // the one in front of db, if any
}

// NewTable returns a Table in db, for a fleet whose store is not the database
// that it shares. [Join] refuses one on the pool that the budget limits.
func NewTable(db *sql.DB) *Table {
	return &Table{&database{open: func() (*sql.DB, error) { return db, nil }}, virtual.GateOf(db)}
}

// errSetup marks a fault that waiting will not cure.
var errSetup = errors.New("fleet: cannot use this database")

func (t *Table) use(ctx context.Context, work func(*sql.Conn, *dialect.Flavor) error) error {
	return t.db.use(ctx, func(conn *sql.Conn, f *dialect.Flavor) error {
		err := work(conn, f)
		if dialect.TableMissing(err) {
			// This also fails when another instance is creating it, which is as good.
			_, createErr := conn.ExecContext(ctx, f.Fleet().Create)
			if err = work(conn, f); dialect.TableMissing(err) && createErr != nil {
				err = createErr
			}
		}
		if dialect.AccessDenied(err) {
			return fmt.Errorf("%w: %w; have its owner run %s, and grant SELECT, INSERT, UPDATE and DELETE on it", errSetup, err, f.Fleet().Create)
		}
		return err
	})
}

// Get implements [Store].
func (t *Table) Get(ctx context.Context, keys ...string) ([]Record, error) {
	if len(keys) == 0 {
		return nil, nil
	}
	return t.read(ctx, nameIn(keys), keys...)
}

// List implements [Store].
func (t *Table) List(ctx context.Context, prefix string) ([]Record, error) {
	const pastASCII = "\x7f"
	return t.read(ctx, "name >= ? AND name < ?", prefix, prefix+pastASCII)
}

func (t *Table) read(ctx context.Context, where string, names ...string) (records []Record, err error) {
	err = t.use(ctx, func(conn *sql.Conn, f *dialect.Flavor) error {
		query := "SELECT name, value, expires_ms, " + f.Fleet().NowMillis + " FROM poolgate_fleet WHERE " + where
		rows, err := conn.QueryContext(ctx, f.SQL(query), arguments(names)...)
		if err != nil {
			return err
		}
		defer rows.Close()
		for rows.Next() {
			var r Record
			var expires, now millis
			if err := rows.Scan(&r.Key, &r.Value, &expires, &now); err != nil {
				return err
			}
			if r.TTL = max(0, expires-now).duration(); expires == 0 || r.TTL > 0 {
				records = append(records, r)
			}
		}
		return rows.Err()
	})
	return records, err
}

// Put implements [Store].
func (t *Table) Put(ctx context.Context, records ...Record) error {
	if len(records) == 0 {
		return nil
	}
	return t.use(ctx, func(conn *sql.Conn, f *dialect.Flavor) error {
		now := f.Fleet().NowMillis
		var rows []string
		var args []any
		for _, r := range records {
			row := "(?, ?, 0)"
			if args = append(args, r.Key, r.Value); r.TTL > 0 {
				row, args = "(?, ?, "+now+" + ?)", append(args, int64(millisOf(r.TTL)))
			}
			rows = append(rows, row)
		}
		// Expired rows can pile up only as fast as others like them are written.
		if slices.ContainsFunc(records, func(r Record) bool { return r.TTL > 0 }) {
			if _, err := conn.ExecContext(ctx, "DELETE FROM poolgate_fleet WHERE expires_ms BETWEEN 1 AND "+now); err != nil {
				return err
			}
		}
		query := "INSERT INTO poolgate_fleet (name, value, expires_ms) VALUES " + strings.Join(rows, ", ") + " " + f.Fleet().Replace
		_, err := conn.ExecContext(ctx, f.SQL(query), args...)
		return err
	})
}

// Swap implements [Store].
func (t *Table) Swap(ctx context.Context, key, old, value string) (swapped bool, err error) {
	err = t.use(ctx, func(conn *sql.Conn, f *dialect.Flavor) error {
		query, args := "UPDATE poolgate_fleet SET value = ? WHERE name = ? AND value = ?", []any{value, key, old}
		if old == "" {
			query, args = f.Fleet().InsertNew, []any{key, value}
		}
		result, err := conn.ExecContext(ctx, f.SQL(query), args...)
		if err != nil {
			return err
		}
		n, err := result.RowsAffected()
		swapped = n == 1
		return err
	})
	return swapped, err
}

// Delete implements [Store].
func (t *Table) Delete(ctx context.Context, keys ...string) error {
	if len(keys) == 0 {
		return nil
	}
	return t.use(ctx, func(conn *sql.Conn, f *dialect.Flavor) error {
		_, err := conn.ExecContext(ctx, f.SQL("DELETE FROM poolgate_fleet WHERE "+nameIn(keys)), arguments(keys)...)
		return err
	})
}

func nameIn(keys []string) string { return "name IN (?" + strings.Repeat(", ?", len(keys)-1) + ")" }

func arguments(texts []string) []any {
	args := make([]any, len(texts))
	for i, text := range texts {
		args[i] = text
	}
	return args
}
