package faults

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"go.uber.org/goleak"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/internal/pool/dialect"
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

type (
	kinds  = []handletest.Kind
	handle = handletest.Handle
)

// rig is one kind of handle with a database of its own behind a relay. For
// SQLite, db and relay are nil.
type rig struct {
	handletest.Kind
	db    *testdb.DB
	relay *relay.Relay
	dsn   string
	log   logbook
}

func newRig(t *testing.T, k handletest.Kind) *rig {
	t.Helper()
	if k.Database == dialect.PostgreSQL {
		return rigOn(t, k, testdb.RecycledPostgres(t))
	}
	db, dsn := k.NewDB(t)
	if db == nil {
		return &rig{Kind: k, dsn: dsn}
	}
	return rigOn(t, k, db)
}

func rigOn(t *testing.T, k handletest.Kind, db *testdb.DB) *rig {
	t.Helper()
	r := &rig{Kind: k, db: db}
	r.relay, r.dsn = db.Relay(t)
	return r
}

// together runs a subtest for each kind, all at once. They mostly sleep, so
// they count as one against -parallel.
func together(t *testing.T, ks kinds, test func(*testing.T, handletest.Kind)) {
	var wg sync.WaitGroup
	for _, k := range ks {
		wg.Go(func() { t.Run(k.Name, func(t *testing.T) { test(t, k) }) })
	}
	wg.Wait()
}

// rigs bounds the rigs in use, or their logins alone would swamp a small machine.
var rigs = make(chan struct{}, 12)

func each(t *testing.T, ks kinds, test func(*testing.T, *rig)) {
	t.Parallel()
	together(t, ks, func(t *testing.T, k handletest.Kind) {
		rigs <- struct{}{}
		t.Cleanup(func() { <-rigs })
		test(t, newRig(t, k))
	})
}

// family is a server of a test's own, and the kinds that reach it.
type family struct {
	kinds  kinds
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
		test(t, family{handletest.Postgres, db, s})
	})
	t.Run("MariaDB", func(t *testing.T) {
		t.Parallel()
		db, s := testdb.PrivateMySQL(t, nil)
		test(t, family{kinds{handletest.MySQL}, db, s})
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

func (r *rig) logged(cfg poolgate.Config) poolgate.Config {
	cfg.Logger = slog.New(slog.NewTextHandler(&r.log, nil))
	return cfg
}

func (r *rig) open(t *testing.T, cfg poolgate.Config) *handle {
	t.Helper()
	return r.Open(t, r.dsn, r.logged(cfg))
}

func (r *rig) plain(t *testing.T, maxConns int) *handle {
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

// controls is how many control connections r's faults can call for.
func (r *rig) controls() int {
	if r.Kind == handletest.MySQL {
		return 1
	}
	return 0
}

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
	must(t, err)
	_, err = tx.Exec("select n from account where id = 1 for update")
	must(t, err)
	return func() { _ = tx.Rollback() }
}

// logbook keeps what a gate logs, a line for each record.
type logbook struct {
	mu    sync.Mutex
	lines []string
}

func (l *logbook) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, string(line))
	return len(line), nil
}

// with returns the lines that have all of the parts.
func (l *logbook) with(parts ...string) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.lines), func(line string) bool { return !containsAll(line, parts...) })
}

func (l *logbook) await(t *testing.T, parts ...string) {
	t.Helper()
	defer func() {
		if t.Failed() {
			t.Logf("log: %s", l.with())
		}
	}()
	testdb.Within(t, 5*slack, fmt.Sprintf("a log line with %q", parts), func() bool { return len(l.with(parts...)) > 0 })
}

func containsAll(s string, parts ...string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(s, part) })
}

// at returns ctx, and stores the file and line of its own call as reports show them.
func at(ctx context.Context, site *string) context.Context {
	_, file, line, _ := runtime.Caller(1)
	*site = fmt.Sprintf("%s:%d)", file, line)
	return ctx
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mustInt(t *testing.T, s handletest.Session, query string, args ...any) int {
	t.Helper()
	n, err := s.Int(t.Context(), query, args...)
	must(t, err)
	return n
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func reasonOf(err error) poolgate.Reason {
	if refusal, ok := errors.AsType[*poolgate.Refusal](err); ok {
		return refusal.Reason
	}
	return ""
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

func awaitQuiet(t *testing.T, h *handle) poolgate.Stats {
	t.Helper()
	testdb.Eventually(t, "every lease to end", func() bool { s := h.Gate.Stats(); return s.Running+s.Waiting == 0 })
	return h.Gate.Stats()
}

// crowd is a number of workers that repeat one call.
type crowd struct {
	served, failed atomic.Int64
	firstError     atomic.Pointer[error]
	// stop waits for the calls under way, and returns the first error of all.
	stop func() error
}

func startCrowd(t *testing.T, workers int, call func() error) *crowd {
	c := &crowd{}
	var stopped atomic.Bool
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for !stopped.Load() {
				err := call()
				if err == nil {
					c.served.Add(1)
					continue
				}
				c.failed.Add(1)
				c.firstError.CompareAndSwap(nil, &err)
				time.Sleep(100 * time.Millisecond)
			}
		})
	}
	c.stop = func() error {
		stopped.Store(true)
		wg.Wait()
		if err := c.firstError.Load(); err != nil {
			return *err
		}
		return nil
	}
	t.Cleanup(func() { _ = c.stop() })
	return c
}

// awaitServed waits until n more calls have succeeded.
func (c *crowd) awaitServed(t *testing.T, n int64) {
	t.Helper()
	want := c.served.Load() + n
	testdb.Eventually(t, fmt.Sprint(n, " more calls to succeed"), func() bool { return c.served.Load() >= want })
}
