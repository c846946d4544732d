package faults

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"go.uber.org/goleak"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

// slack is added to each promised time, for a busy machine. What the promises
// rule out takes far longer, mostly for ever.
const slack = 2 * time.Second

// TestMain fails the run if any fault left a goroutine behind.
func TestMain(m *testing.M) {
	_ = mysql.SetLogger(&mysql.NopLogger{}) // fails only for nil
	goleak.VerifyTestMain(m)
}

// rig is one kind of handle with a database of its own behind a relay. For
// SQLite, db and relay are nil.
type rig struct {
	Kind
	db    *testdb.DB
	relay *relay.Relay
	dsn   string
	log   Log
}

func newRig(t *testing.T, k Kind) *rig {
	t.Helper()
	db, dsn := k.RecycledDB(t)
	if db == nil {
		return &rig{Kind: k, dsn: dsn}
	}
	return rigOn(t, k, db)
}

func rigOn(t *testing.T, k Kind, db *testdb.DB) *rig {
	t.Helper()
	r := &rig{Kind: k, db: db}
	r.relay, r.dsn = db.Relay(t)
	return r
}

// together runs a subtest for each kind, all at once. They mostly sleep, so
// they count as one against -parallel.
func together(t *testing.T, ks []Kind, test func(*testing.T, Kind)) {
	var wg sync.WaitGroup
	for _, k := range ks {
		wg.Go(func() { t.Run(k.Name, func(t *testing.T) { test(t, k) }) })
	}
	wg.Wait()
}

// rigs bounds the rigs in use, or their logins alone would swamp a small machine.
var rigs = make(chan struct{}, 12)

func each(t *testing.T, ks []Kind, test func(*testing.T, *rig)) {
	t.Parallel()
	together(t, ks, func(t *testing.T, k Kind) {
		rigs <- struct{}{}
		t.Cleanup(func() { <-rigs })
		test(t, newRig(t, k))
	})
}

// family is a server of a test's own, and the kinds that reach it.
type family struct {
	kinds  []Kind
	admin  *testdb.DB
	server interface {
		Start(context.Context) error
		Stop(context.Context) error
		Crash(context.Context) error
	}
}

func eachServer(t *testing.T, test func(*testing.T, family)) {
	t.Run("PostgreSQL", func(t *testing.T) {
		t.Parallel()
		db, s := testdb.PrivatePostgres(t, nil)
		test(t, family{Postgres, db, s})
	})
	t.Run("MariaDB", func(t *testing.T) {
		t.Parallel()
		db, s := testdb.PrivateMySQL(t, nil)
		test(t, family{[]Kind{MySQL}, db, s})
	})
}

// twin lets e log in to a database of the same name on another server, as it
// could after a failover.
func twin(t *testing.T, other *testdb.DB, e server.Endpoint) {
	t.Helper()
	if e.Protocol == server.MySQLProtocol {
		other.Exec(t, "create database "+e.Database)
		other.Exec(t, fmt.Sprintf("create user %s identified by '%s'", e.User, e.Password))
		other.Exec(t, fmt.Sprintf("grant all on %s.* to %s", e.Database, e.User))
		return
	}
	other.Exec(t, fmt.Sprintf("create role %s login password '%s'", e.User, e.Password))
	other.Exec(t, fmt.Sprintf("create database %s owner %s", e.Database, e.User))
}

func (r *rig) open(t *testing.T, cfg poolgate.Config) *Handle {
	t.Helper()
	return r.Open(t, r.dsn, r.log.Attach(cfg))
}

func (r *rig) plain(t *testing.T, maxConns int) *Handle {
	t.Helper()
	return r.Plain(t, r.dsn, maxConns)
}

// asUser makes r connect as a new user who is no superuser.
func (r *rig) asUser(t *testing.T) server.Endpoint {
	t.Helper()
	user := r.db.NewUser(t)
	user.Addr = r.relay.Addr()
	r.dsn = user.DSN()
	return user
}

// controls is how many control connections a pool can open for a fault: to kill a statement, or to ask why one is stuck.
const controls = 1

const bump = "update account set n = n + 1 where id = 1"

func (r *rig) createAccount(t *testing.T) {
	t.Helper()
	r.db.Exec(t, "create table account (id int primary key, n int)")
	r.db.Exec(t, "insert into account values (1, 0)")
}

// lockAccount makes bump wait until unlock is called.
func (r *rig) lockAccount(t *testing.T) (unlock func()) {
	t.Helper()
	r.createAccount(t)
	tx, err := r.db.Observer.BeginTx(t.Context(), nil)
	Must(t, err)
	_, err = tx.Exec("select n from account where id = 1 for update")
	Must(t, err)
	return func() { _ = tx.Rollback() }
}

func start(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}

var errStillRunning = errors.New("the call has not returned")

func resultWithin(d time.Duration, result <-chan error) error {
	select {
	case err := <-result:
		return err
	case <-time.After(d):
		return errStillRunning
	}
}

// abandonable starts a call. abandon cancels it, and expects the context's error.
func (r *rig) abandonable(t *testing.T, call func(context.Context) error) (abandon func()) {
	ctx, cancel := context.WithCancel(t.Context())
	result := start(func() error { return call(ctx) })
	return func() {
		t.Helper()
		cancel()
		if err := <-result; !r.Ended(err, context.Canceled) {
			t.Errorf("got %v; want the context's error", err)
		}
	}
}

// running is abandonable for a statement, and returns once the server runs it.
func (r *rig) running(t *testing.T, h *Handle, query string) (abandon func()) {
	abandon = r.abandonable(t, func(ctx context.Context) error { return h.Exec(ctx, query) })
	r.db.WaitStatement(t, query)
	return abandon
}
