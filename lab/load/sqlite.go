package load

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"modernc.org/sqlite"
)

// OpenSQLite creates a database in a temporary directory, which Close removes.
func OpenSQLite(ctx context.Context) (*Database, error) {
	e := new(embedded)
	err := errors.Join(
		e.driver.RegisterScalarFunction("nap", 1, e.nap),
		e.driver.RegisterScalarFunction("digest", 1, digest))
	if err != nil {
		return nil, err
	}
	if e.dir, err = os.MkdirTemp("", "poolgate-drill-"); err != nil {
		return nil, err
	}
	// SQLite looks for an interrupt only between function calls, so a sleep is
	// a row of short naps. Each returns the time that is left.
	const naps = "with recursive naps(rest) as (select {hold} union all select nap(rest) from naps where rest > 0) "
	const took = naps + "select {hold} - min(rest) from naps as {alias}"
	db := &Database{
		Kind: SQLite, Schema: "main", Address: "a temporary file",
		control: sql.OpenDB(sqliteConnector{e, new(atomic.Int64)}),
		engine:  e,
		queries: queries{
			sleep:     took,
			lockable:  took,
			hotRow:    naps + "update hot as {alias} set n = n + (select count(*) from naps) where id = {key}",
			cpu:       "select count(digest(body)) from items as {alias} where id < {arg}",
			pointRead: "select n from items as {alias} where id = {arg}",
			param:     "?1",
			create:    "pragma journal_mode = wal",
		},
	}
	db.connector = dialCounter{sqliteConnector{e, &e.open}, &db.dials}
	return db.connect(ctx, "select sqlite_version()")
}

// embedded stands in for a server. Its backends are the open connections.
type embedded struct {
	driver sqlite.Driver
	dir    string
	open   atomic.Int64
	frozen sync.RWMutex
}

func (e *embedded) nap(_ *sqlite.FunctionContext, args []driver.Value) (driver.Value, error) {
	rest, _ := args[0].(float64)
	start := time.Now()
	e.frozen.RLock()
	defer e.frozen.RUnlock()
	time.Sleep(min(time.Duration(rest*float64(time.Second)), 10*time.Millisecond))
	return rest - time.Since(start).Seconds(), nil
}

func digest(_ *sqlite.FunctionContext, args []driver.Value) (driver.Value, error) {
	text, _ := args[0].(string)
	return int64(sha256.Sum256([]byte(text))[0]), nil
}

func (e *embedded) backends(context.Context) (int, error) { return int(e.open.Load()), nil }
func (e *embedded) evict(context.Context) error           { return nil }
func (e *embedded) close() error                          { return os.RemoveAll(e.dir) }

func (e *embedded) lock(ctx context.Context, d time.Duration) error {
	e.frozen.Lock()
	defer e.frozen.Unlock()
	sleep(ctx, d)
	return nil
}

type sqliteConnector struct {
	engine *embedded
	open   *atomic.Int64
}

func (c sqliteConnector) Driver() driver.Driver { return &c.engine.driver }

func (c sqliteConnector) Connect(context.Context) (driver.Conn, error) {
	conn, err := c.Driver().Open(filepath.Join(c.engine.dir, "drill.db") + "?_pragma=busy_timeout(1000)&_pragma=synchronous(off)")
	if err != nil {
		return nil, err
	}
	full, ok := conn.(sqliteConn)
	if !ok {
		return nil, errors.Join(fmt.Errorf("%T lacks a method that pools use", conn), conn.Close())
	}
	c.open.Add(1)
	return countedConn{full, c.open}, nil
}

type sqliteConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ConnPrepareContext
	driver.ExecerContext
	driver.QueryerContext
	driver.Pinger
	driver.SessionResetter
	driver.Validator
}

type countedConn struct {
	sqliteConn
	open *atomic.Int64
}

func (c countedConn) Close() error {
	defer c.open.Add(-1)
	return c.sqliteConn.Close()
}
