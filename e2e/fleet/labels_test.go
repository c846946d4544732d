package fleet_test

import (
	"context"
	"database/sql/driver"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/go-sql-driver/mysql"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/fleettest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/sqlgate"
)

// front is a real server as a cluster or a proxy would show it. It is also the
// log of the pools that it opens.
type front struct {
	driver.Connector
	// refusal answers each statement that holds the text refused.
	refused string
	refusal uint16
	// comment replaces the server's version comment.
	comment string

	down, lenient           atomic.Bool
	labels, locks, warnings atomic.Int32
}

func (f *front) open(t *testing.T, db *testdb.DB) *sqlgate.Pool {
	if f.Connector == nil {
		var err error
		f.Connector, err = mysql.MySQLDriver{}.OpenConnector(db.DSN())
		Must(t, err)
	}
	pool, err := sqlgate.New(f, poolgate.Config{MaxConns: 20, Logger: slog.New(slog.NewTextHandler(f, nil))})
	Must(t, err)
	t.Cleanup(func() { Must(t, pool.Close()) })
	return pool
}

func (f *front) Write(line []byte) (int, error) {
	if strings.Contains(string(line), "cannot count connections") {
		f.warnings.Add(1)
	}
	return len(line), nil
}

func (f *front) Connect(ctx context.Context) (driver.Conn, error) {
	if f.down.Load() {
		return nil, mysql.ErrInvalidConn
	}
	conn, err := f.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return frontConn{conn.(mysqlConn), f}, nil
}

func (f *front) hear(query string) error {
	if strings.Contains(query, "GET_LOCK(") {
		f.locks.Add(1)
	}
	if strings.Contains(query, "GET_LOCK(CONCAT") {
		f.labels.Add(1)
	}
	if f.refused != "" && strings.Contains(query, f.refused) && !f.lenient.Load() {
		return &mysql.MySQLError{Number: f.refusal, Message: "no " + f.refused + " here"}
	}
	return nil
}

type mysqlConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ExecerContext
	driver.QueryerContext
	driver.Validator
}

type frontConn struct {
	mysqlConn
	front *front
}

func (c frontConn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	if err := c.front.hear(query); err != nil {
		return nil, err
	}
	return c.mysqlConn.ExecContext(ctx, query, args)
}

func (c frontConn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	if err := c.front.hear(query); err != nil {
		return nil, err
	}
	if query == "select @@version_comment limit 1" && c.front.comment != "" {
		query = "select '" + c.front.comment + "'"
	}
	return c.mysqlConn.QueryContext(ctx, query, args)
}

func TestSessionsAreLabelledOnlyWhereThatWorksAndIsHarmless(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		front    *front
		labelled bool
	}{
		"a plain server":         {&front{}, true},
		"Percona XtraDB Cluster": {&front{refused: "GET_LOCK", refusal: 1105}, false},
		"MariaDB with Galera":    {&front{refused: "GET_LOCK", refusal: 1235}, false},
		"Vitess":                 {&front{refused: "IS_USED_LOCK", refusal: 1235}, false},
		"ProxySQL":               {&front{comment: "(ProxySQL)"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db, f := testdb.MySQL(t), c.front
			first, second := f.open(t, db), f.open(t, db)
			joinBoth(t, even, first, second)
			fleettest.Await(t, "a warning from each", func() bool { return c.labelled || f.warnings.Load() == 2 })
			defer hold(t, first, 5)()
			defer hold(t, second, 5)()
			if n := f.labels.Load(); (n > 0) != c.labelled || c.labelled && f.warnings.Load() > 0 {
				t.Errorf("%d sessions were labelled, with %d warnings", n, f.warnings.Load())
			}
		})
	}
}

func TestServerThatWasDownAtJoinIsAskedLater(t *testing.T) {
	t.Parallel()
	f := &front{refused: "GET_LOCK", refusal: 1105}
	f.down.Store(true)
	pool := f.open(t, testdb.MySQL(t))
	member := join(t, pool, even)
	f.down.Store(false)
	fleettest.Await(t, "a warning", func() bool { return f.warnings.Load() == 1 })
	awaitShare(t, member, 13)
	hold(t, pool, 5)()
}

func TestFleetOutlivesAServerThatBeginsToRefuseItsCensus(t *testing.T) {
	t.Parallel()
	db, f := testdb.MySQL(t), &front{refused: "_LOCK", refusal: 1105}
	f.lenient.Store(true)
	a, b := joinBoth(t, even, f.open(t, db), f.open(t, db))
	f.lenient.Store(false)
	Must(t, a.Close())
	awaitShare(t, b, 13)
	if f.warnings.Load() == 0 {
		t.Error("the loss of the census was not logged")
	}
}

func TestMultiplexedSessionsTakeNoNamedLock(t *testing.T) {
	t.Parallel()
	db, before, after := testdb.MySQL(t), &front{}, &front{}
	first, second := before.open(t, db), after.open(t, db)
	multiplex := func(c *poolgate.Config) { c.Conns.Multiplexed = true }
	Must(t, first.Gate().Update(multiplex))
	joinBoth(t, even, first, second)
	Must(t, second.Gate().Update(multiplex))
	taken := after.locks.Load()
	hold(t, first, 5)()
	hold(t, second, 5)()
	if a, b := before.locks.Load(), after.locks.Load()-taken; a+b > 0 {
		t.Errorf("%d locks with the setting made before Join, and %d with it made after; want none", a, b)
	}
}

func TestNoLabelsLeavesSessionsAlone(t *testing.T) {
	t.Parallel()
	cfg := even
	cfg.NoLabels = true
	db, f := testdb.MySQL(t), &front{}
	pool := f.open(t, db)
	a, b := joinBoth(t, cfg, pool, f.open(t, db))
	hold(t, pool, 5)()
	Must(t, a.Close())
	awaitShare(t, b, 13)
	if labels, warnings := f.labels.Load(), f.warnings.Load(); labels+warnings > 0 {
		t.Errorf("%d labels and %d warnings; want none", labels, warnings)
	}

	postgres := testdb.Postgres(t)
	pool = openPool(t, postgres.Driver(), postgres.DSN()+"&application_name=shop")
	join(t, pool, cfg)
	var name string
	if Must(t, pool.DB().QueryRowContext(t.Context(), "SHOW application_name").Scan(&name)); name != "shop" {
		t.Errorf("application_name is %q", name)
	}
}
