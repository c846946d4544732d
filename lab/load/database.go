// Package load replays a scenario against a real database through a pool, and
// measures what the callers and the server saw.
package load

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/scenario"
)

// Kind is a kind of database.
type Kind string

// The kinds of database.
const (
	PostgreSQL Kind = "PostgreSQL"
	MySQL      Kind = "MySQL"
	SQLite     Kind = "SQLite"
)

const (
	itemCount   = 100_000
	hashedItems = 10_000
	// chore limits each statement of the set-up and the clean-up.
	chore = 20 * time.Second
	// Filling a table takes far longer on a small or busy server.
	fillChore = 2 * time.Minute
)

// Database is a server and a scratch schema on it. Nothing outside that schema
// is read or written, except the server's list of sessions. Run one scenario
// on it at a time.
type Database struct {
	Kind Kind
	// Version is the server's own, and Address names it without credentials.
	Version, Address string
	// Schema is the scratch schema's name. It does not exist before Prepare.
	Schema string

	// control is the generator's own way in, beside the pool under test.
	control   *sql.DB
	connector driver.Connector
	pgx       *pgxpool.Config // nil except on PostgreSQL
	mysql     *mysql.Config   // nil except on MySQL
	queries   queries
	engine    engine
	hostPort  string // empty except on PostgreSQL
	relay     atomic.Pointer[relay.Relay]

	created, hasItems, hasKeys bool
	dials                      atomic.Int64
}

// queries is the SQL that differs between databases. [Database.text] fills in
// the names in braces.
type queries struct {
	// sleep returns how many seconds it took. lockable is the same, but waits
	// while the table "ice" is locked.
	sleep, lockable        string
	hotRow, cpu, pointRead string
	// param stands for a statement's one argument.
	param string

	create, drop string
	// prefix qualifies a table's name.
	prefix string
}

// engine is the behaviour that differs between databases.
type engine interface {
	// backends counts the sessions of the pool under test.
	backends(ctx context.Context) (int, error)
	// evict stops statements that a closed pool left running.
	evict(ctx context.Context) error
	// lock holds up lockable statements until it returns, which is after d.
	lock(ctx context.Context, d time.Duration) error
	close() error
}

func scratchName() string { return "poolgate_drill_" + strings.ToLower(rand.Text()[:10]) }

// connect checks that the server answers, and closes db if it does not.
func (db *Database) connect(ctx context.Context, versionQuery string) (*Database, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if err := db.control.QueryRowContext(ctx, versionQuery).Scan(&db.Version); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot reach %s at %s: %w", db.Kind, db.Address, err), db.Close())
	}
	return db, nil
}

// Prepare creates what the scenario needs in the scratch schema, if it is not
// there yet.
func (db *Database) Prepare(ctx context.Context, s scenario.Scenario) error {
	if err := cmp.Or(ctx.Err(), db.Check(s)); err != nil {
		return err
	}
	in := db.queries.prefix
	if !db.created {
		err := db.exec(ctx, db.queries.create)
		// Unless the server said no, the statement may have run.
		db.created = !errors.As(err, new(*pgconn.PgError)) && !errors.As(err, new(*mysql.MySQLError))
		if err == nil {
			err = db.exec(ctx,
				"create table "+in+"hot (id integer primary key, n bigint)", fmt.Sprintf("insert into %shot values (0, 0), (%d, 0)", in, scenario.HotKey),
				"create table "+in+"items (id integer primary key, n integer, body varchar(100))",
				"create table "+in+"digits (d integer)", "insert into "+in+"digits values (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)",
				"create table "+in+"ice (id integer primary key)", "insert into "+in+"ice values (1)")
		}
		if err != nil {
			return fmt.Errorf("cannot create the scratch schema %s: %w", db.Schema, err)
		}
	}
	for _, st := range s.Streams {
		var err error
		switch {
		case readsItems(st) && !db.hasItems:
			err = db.fill(ctx, "items", "id, id, concat('item ', id)")
			db.hasItems = err == nil
		case st.Work == scenario.HotRow && st.Key == scenario.AnyKey && !db.hasKeys:
			err = db.fill(ctx, "hot", "id + 1, 0")
			db.hasKeys = err == nil
		}
		if err != nil {
			return fmt.Errorf("cannot fill the scratch schema %s: %w", db.Schema, err)
		}
	}
	return nil
}

// fill adds a row to a table for each id from 0 to 99,999.
func (db *Database) fill(ctx context.Context, table, columns string) error {
	in := db.queries.prefix
	err := db.execWithin(ctx, fillChore, fmt.Sprintf(`insert into %[1]s%[2]s select %[3]s from (
		select a.d + 10*b.d + 100*c.d + 1000*d.d + 10000*e.d as id
		from %[1]sdigits a, %[1]sdigits b, %[1]sdigits c, %[1]sdigits d, %[1]sdigits e) as ids order by id`, in, table, columns))
	if err == nil && db.Kind == PostgreSQL {
		err = db.exec(ctx, "vacuum analyze "+in+table)
	}
	return err
}

// exec runs statements to their end even if ctx is cancelled, so that the drop
// in Close cannot overtake a create.
func (db *Database) exec(ctx context.Context, statements ...string) error {
	return db.execWithin(ctx, chore, statements...)
}

func (db *Database) execWithin(ctx context.Context, limit time.Duration, statements ...string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
	defer cancel()
	for _, statement := range statements {
		if statement == "" {
			continue
		}
		if _, err := db.control.ExecContext(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}

// sweep waits for a closed pool's sessions to go, so that they neither count
// against the next pool nor hold locks. It gives up waiting after two seconds:
// behind a pooler they stay.
func (db *Database) sweep(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), chore)
	defer cancel()
	for start := time.Now(); time.Since(start) < 2*time.Second; time.Sleep(10 * time.Millisecond) {
		if n, err := db.engine.backends(ctx); n == 0 || err != nil {
			return err
		}
		if err := db.engine.evict(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Close removes the scratch schema and disconnects.
func (db *Database) Close() error {
	var err error
	if db.created {
		if err = db.exec(context.Background(), db.queries.drop); err != nil {
			err = fmt.Errorf("the scratch schema may be left; remove it with %q: %w", db.queries.drop, err)
		}
	}
	return errors.Join(err, db.control.Close(), db.engine.close())
}

// dialCounter counts the connections that a pool starts to open.
type dialCounter struct {
	driver.Connector
	dials *atomic.Int64
}

func (c dialCounter) Connect(ctx context.Context) (driver.Conn, error) {
	c.dials.Add(1)
	return c.Connector.Connect(ctx)
}

// sleep waits for d, and reports false if ctx ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}
