package fleet

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/pool/virtual"
)

// Table is a [Store] in the table poolgate_fleet of a PostgreSQL or MySQL
// database, which it creates when it finds none. Each call commits by itself,
// whatever the session's defaults, and leaves the session as it was. So it works
// through a pooler in transaction mode.
type Table struct {
	db   *database
	gate *poolgate.Gate // the one in front of db, if any

	defaults atomic.Pointer[defaults]
	timedOut atomic.Pointer[time.Time] // when a call last did
}

// defaults is what the sessions were last seen to need.
type defaults struct {
	plain dialect.Bracket
	read  time.Time
}

// recheckDefaults is how soon a change of the server's or the user's defaults is
// noticed. Asking at every call would double the load on the store.
const recheckDefaults = 10 * time.Second

// NewTable returns a Table in db, for a fleet whose store is not the database
// that it shares. [Join] refuses one on the pool that the budget limits.
func NewTable(db *sql.DB) *Table {
	return &Table{db: &database{open: func() (*sql.DB, error) { return db, nil }}, gate: virtual.GateOf(db)}
}

// limitLocksFor is how long after a timeout the server is told to limit its waits for a
// lock, or each round would leave one more backend behind a locked table. Doing so
// always would triple the round trips.
const limitLocksFor = 10 * time.Second

func (t *Table) plain(ctx context.Context, conn *sql.Conn, f *dialect.Flavor) (dialect.Bracket, error) {
	if d := t.defaults.Load(); d != nil && time.Since(d.read) < recheckDefaults {
		return d.plain, nil
	}
	plain, err := f.Fleet().Plain(ctx, conn)
	if err == nil {
		t.defaults.Store(&defaults{plain, time.Now()})
	}
	return plain, err
}

func (t *Table) use(ctx context.Context, work func(*sql.Conn, *dialect.Flavor) error) error {
	return t.db.use(ctx, func(conn *sql.Conn, f *dialect.Flavor) error {
		plain, err := t.plain(ctx, conn, f)
		if err != nil {
			return err
		}
		if by, limited := ctx.Deadline(); limited {
			if at := t.timedOut.Load(); at != nil && time.Since(*at) < limitLocksFor {
				plain = f.LimitLockWait(plain, time.Until(by)/2)
			}
		}
		try := func() error { return within(ctx, conn, plain, func() error { return work(conn, f) }) }
		if err = try(); dialect.TableMissing(err) {
			// This also fails when another instance is creating it, which is as good.
			createErr := within(ctx, conn, plain, func() error {
				_, err := conn.ExecContext(ctx, f.Fleet().Create)
				return err
			})
			if err = try(); dialect.TableMissing(err) && createErr != nil {
				err = createErr
			}
		}
		if err != nil && ctx.Err() != nil || dialect.FailureOf(err) == dialect.FailureTimeout {
			t.timedOut.Store(new(time.Now()))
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
		query := "SELECT name, value, expires_ms, " + f.Fleet().NowMillis + " FROM poolgate_fleet WHERE " + where + dialect.AllRows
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
