package doctor

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/httpgate"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
)

// scene stages some trouble, and returns the flags that doctor needs beside --dsn.
type scene func(*stage.Stage) []string

// pgbench runs until the test ends.
func pgbench(s *stage.Stage, e server.Endpoint, args ...string) {
	program, err := exec.LookPath("pgbench")
	if err != nil {
		testdb.Missing(s.T, err)
	}
	cmd := exec.CommandContext(s.T.Context(), program, append(args, "-n", "-T60", "-f", stage.File(s.T, "select count(*) from items"), e.DSN())...)
	cmd.Stderr = s.T.Output()
	s.Must(cmd.Start())
	s.T.Cleanup(func() { _ = cmd.Wait() }) // it was killed
	testdb.Eventually(s.T, "pgbench to start", func() bool {
		return s.Int(s.T, "select count(*) from pg_stat_activity where application_name = 'pgbench'") > 0
	})
}

func healthy(s *stage.Stage) []string {
	pool, flags := s.Instance(s.App, poolgate.Config{MaxConns: 4})
	s.Repeat(2, pool.DB(), stage.Update(5))
	// Some clients end every read with a rollback.
	s.Loop(1, 10*time.Millisecond, func(ctx context.Context, _ int) error { return inTx(ctx, pool.DB(), false, "select * from items") })
	if s.IsPostgres() {
		b := s.PgBouncer(s.T, server.PgBouncerOptions{PoolSize: 4})
		pgbench(s, b.Endpoint, "-c3", "-R100")
		flags = append(flags, "--pgbouncer", b.DSN())
	}
	return flags
}

func inTx(ctx context.Context, db *sql.DB, commit bool, statements ...string) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	for _, statement := range statements {
		if _, err := tx.ExecContext(ctx, statement); err != nil {
			return err
		}
	}
	if commit {
		return tx.Commit()
	}
	return nil
}

func storm(s *stage.Stage) []string {
	if s.IsPostgres() {
		pgbench(s, s.App, "-C", "-c4", "-R60")
		return nil
	}
	db := s.Pool(s.App)
	db.SetMaxIdleConns(0)
	s.Repeat(1, db, "select 1")
	return nil
}

func stormOnPgBouncer(s *stage.Stage) []string {
	b := s.PgBouncer(s.T, server.PgBouncerOptions{})
	for range 4 {
		db := s.Pool(b.Endpoint)
		s.Loop(1, 0, func(ctx context.Context, _ int) error {
			db.SetMaxIdleConns(0)
			conn, err := db.Conn(ctx)
			if err != nil {
				return err
			}
			time.Sleep(100 * time.Millisecond)
			return conn.Close()
		})
	}
	return []string{"--pgbouncer", b.DSN()}
}

func idle(s *stage.Stage) []string {
	for range 4 {
		s.Begin(s.Pool(s.App), "select * from items")
	}
	return nil
}

func chain(s *stage.Stage) []string {
	db := s.Pool(s.App)
	s.Begin(db, stage.Update(1))
	s.Start(s.Begin(db, stage.Update(2)), stage.Update(1))
	s.Start(db, stage.Update(2))
	s.Start(db, stage.Update(2))
	s.WaitRunning(s.T, 3)
	return nil
}

func hotRow(s *stage.Stage) []string {
	db := s.Pool(s.App)
	s.Loop(9, 0, func(ctx context.Context, _ int) error {
		return inTx(ctx, db, true, stage.Update(1), s.Sleep(20*time.Millisecond))
	})
	s.WaitBackends(s.T, 9)
	return nil
}

func leakOnInstance(s *stage.Stage) []string {
	pool, flags := s.Instance(s.App, poolgate.Config{MaxConns: 5, LeakAfter: 100 * time.Millisecond})
	s.Begin(pool.DB(), "select * from items")
	testdb.Eventually(s.T, "the leak to be noticed", func() bool { return pool.Gate().Holders()[0].Leaked })
	return flags
}

func leakOutside(s *stage.Stage) []string {
	db := s.Pool(s.App)
	s.Loop(1, 200*time.Millisecond, func(ctx context.Context, _ int) error {
		_, err := db.QueryContext(ctx, "select * from items")
		return err
	})
	return []string{"--for=2400ms"}
}

func declaredRetries(s *stage.Stage) []string {
	pool, flags := s.Instance(s.App, poolgate.Config{MaxConns: 4})
	guard, err := httpgate.New(pool.Gate(), httpgate.Config{})
	s.Must(err)
	handler := guard.Wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := pool.DB().ExecContext(r.Context(), "select 1"); err != nil {
			httpgate.Error(w, r, err)
		}
	}))
	s.Loop(3, 20*time.Millisecond, func(ctx context.Context, attempt int) error {
		r := httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil)
		r.Header.Set("X-Retry-Count", fmt.Sprint(attempt))
		handler.ServeHTTP(httptest.NewRecorder(), r)
		return nil
	})
	return flags
}

func failingRetries(s *stage.Stage) []string {
	db := s.Pool(s.App)
	if s.IsPostgres() {
		s.Repeat(2, db, "do $$ begin perform from items; raise sqlstate '40001'; end $$")
		return nil
	}
	s.Loop(4, 0, func(ctx context.Context, worker int) error {
		return inTx(ctx, db, true, stage.Update(1+worker%2), s.Sleep(10*time.Millisecond), stage.Update(2-worker%2))
	})
	return nil
}

func fullPgBouncer(s *stage.Stage) []string {
	b := s.PgBouncer(s.T, server.PgBouncerOptions{PoolSize: 2})
	s.Repeat(12, s.Pool(b.Endpoint), s.Sleep(60*time.Millisecond))
	return []string{"--pgbouncer", b.DSN()}
}

func namedStatements(s *stage.Stage) []string {
	b := s.PgBouncer(s.T, server.PgBouncerOptions{PoolSize: 2})
	if version, _ := exec.Command("pgbouncer", "--version").Output(); string(version) >= "PgBouncer 1.21" {
		b = s.PgBouncer(s.T, server.PgBouncerOptions{PoolSize: 2, Settings: server.Settings{"max_prepared_statements": "0"}})
	}
	for range 4 {
		s.Repeat(1, s.Pool(b.Endpoint), "select note from items where id = $1", 1)
	}
	return []string{"--pgbouncer", b.DSN()}
}

func namedStatementsSeenThroughPgBouncer(s *stage.Stage) []string {
	b := s.PgBouncer(s.T, server.PgBouncerOptions{PoolSize: 1})
	_, err := s.Pool(b.Endpoint).ExecContext(s.T.Context(), "prepare mine as select 1")
	s.Must(err)
	return []string{"--dsn", b.DSN()}
}

func open(s *stage.Stage, n int) {
	for range n {
		s.Must(s.Pool(s.App).PingContext(s.T.Context()))
	}
}

// fill leaves the server two ordinary slots, for the decoys.
func fill(s *stage.Stage) []string {
	if open(s, 38); !s.IsPostgres() {
		open(s, 2)
	}
	return []string{"--dsn", s.DSN()}
}

func beyondPlan(s *stage.Stage) []string {
	open(s, 8)
	return []string{"--plan", stage.File(s.T, "services: [{name: shop, instances: 1, pool: 4}]")}
}

// decoys are a report and a forgotten console, both older than the limit and in nobody's way.
func decoys(s *stage.Stage) {
	db := s.Pool(s.Monitor)
	s.Begin(db, "select count(*) from items")
	s.Start(db, s.Sleep(time.Minute))
}

type trial struct {
	name   string
	scenes []scene
	// want is the kinds that must be found. The first must rank first, with this evidence.
	want         []kind
	evidence     string
	postgresOnly bool
}

var trials = []trial{
	{name: "healthy", scenes: []scene{healthy}},
	{"storm", []scene{storm}, []kind{connectionStorm}, "connections a second", false},
	{"idle", []scene{idle}, []kind{idleInTx}, "idle in tx", false},
	{"hot row", []scene{hotRow}, []kind{lockChain}, "Root blocker", false},
	{"leak on an instance", []scene{leakOnInstance}, []kind{leak}, "doctor.leakOnInstance", false},
	{"leak outside", []scene{leakOutside}, []kind{leak}, "went idle", false},
	{"declared retries", []scene{declaredRetries}, []kind{retries}, "marked as a retry", false},
	{"failing retries", []scene{failingRetries}, []kind{retries}, "fail a second", false},
	{"no headroom", []scene{fill}, []kind{noHeadroom}, "max_connections 42", false},
	{"beyond the plan", []scene{beyondPlan}, []kind{overPlan}, "the plan has 5", false},
	{"two causes", []scene{chain, storm}, []kind{lockChain, connectionStorm}, "Root blocker", false},
	{"storm on PgBouncer", []scene{stormOnPgBouncer}, []kind{connectionStorm}, "came and went", true},
	{"full PgBouncer", []scene{fullPgBouncer}, []kind{poolerFull}, "pool_size of 2", true},
	{"named statements", []scene{namedStatements}, []kind{preparedInTx}, "42P05", true},
	{"named statements through PgBouncer", []scene{namedStatementsSeenThroughPgBouncer}, []kind{preparedInTx}, "1 named statement", true},
}

func examine(s *stage.Stage, flags ...string) (r report, text string) {
	s.T.Helper()
	text, err := stage.Run(s.T, Command(), append([]string{"--json", "--for=1200ms", "--too-long=1s", "--dsn", s.Monitor.DSN()}, flags...)...)
	if json.Unmarshal([]byte(text), &r) != nil {
		s.T.Fatalf("%v: %s", err, text)
	}
	code := 0
	if e, ok := errors.AsType[exit](err); ok {
		code = e.code
	}
	if grave := slices.ContainsFunc(r.Findings, func(f *finding) bool { return f.Severity != notice }); grave != (code == exitFindings) || code == exitUnexamined {
		s.T.Errorf("exit code %d (%v) for:\n%s", code, err, text)
	}
	return r, text
}

func (c trial) run(s *stage.Stage) {
	var flags []string
	for _, scene := range c.scenes {
		flags = append(flags, scene(s)...)
	}
	// The ranking is the same for both databases, and one of them shows it without decoys.
	for _, decoyed := range slices.Compact([]bool{!s.IsPostgres(), true}) {
		if decoyed {
			decoys(s)
			time.Sleep(100 * time.Millisecond)
		}
		// On a starved machine the staged load itself can stall for all of a sample.
		testdb.Eventually(s.T, fmt.Sprintf("%v to rank first, with decoys %v", c.want, decoyed), func() bool {
			r, text := examine(s, flags...)
			s.T.Log(text)
			return c.matches(s.T, r, decoyed)
		})
	}
}

func (c trial) matches(t testing.TB, r report, decoyed bool) bool {
	var got []kind
	for _, f := range r.Findings {
		if f.Severity != notice || !decoyed {
			got = append(got, f.Kind)
		}
		if len(f.Evidence) == 0 || f.Next == "" {
			t.Errorf("%s lacks evidence or a next step", f.Kind)
		}
	}
	if len(c.want) == 0 {
		// There is a notice for each decoy, and no need to raise the limit.
		return len(got) == 0 && (!decoyed || len(r.Findings) == 2) && r.Raise.Answer == "not_needed"
	}
	missing := slices.ContainsFunc(c.want, func(k kind) bool { return !slices.Contains(got, k) })
	return !missing && got[0] == c.want[0] && strings.Contains(fmt.Sprint(r.Findings[0].Evidence), c.evidence)
}

// Counters are the whole server's, so trials take turns on each of a few servers.
// More servers, or other tests, would take the cores that a storm needs to reach its rate.
func TestTheStagedCauseRanksFirst(t *testing.T) {
	var all sync.WaitGroup
	defer all.Wait()
	for name, lanes := range map[string]int{"postgres": 2, "mariadb": 1} {
		for lane := range lanes {
			all.Go(func() {
				t.Run(name, func(t *testing.T) {
					site := stage.Private(t, name, server.Settings{"max_connections": "42"})
					for i, c := range trials {
						if i%lanes == lane && (site.IsPostgres() || !c.postgresOnly) {
							t.Run(c.name, func(t *testing.T) { c.run(site.New(t)) })
						}
					}
				})
			})
		}
	}
}

func TestAFullServerAndTheQuestionOfRaisingItsLimit(t *testing.T) {
	t.Parallel()
	stage.Each(t, server.Settings{"max_connections": "12"}, func(t *testing.T, site *stage.Site) {
		s := site.New(t)
		for s.Pool(s.App).PingContext(t.Context()) == nil {
			continue
		}
		text, _ := stage.Run(t, Command(), "--for=1s", "--dsn", s.Monitor.DSN())
		stage.Want(t, text, "1. CRITICAL: No admin headroom", "refused our own connection", "Could not see:")

		ask := func(want string, flags ...string) string {
			t.Helper()
			// The last run's slot may not be free yet.
			var text string
			testdb.Eventually(t, "the reserved slot", func() bool {
				text, _ = stage.Run(t, Command(), append([]string{"--for=1s", "--dsn", s.DSN()}, flags...)...)
				return !strings.Contains(text, "refused our own")
			})
			stage.Want(t, text, "May I raise max_connections? "+want)
			return text
		}
		plan := []string{"--plan", stage.File(t, "services: [{name: shop, instances: 4, pool: 9}]")}
		stage.Want(t, ask("That cannot be told"), "Not known: how many connections the clients' pools would open", "Memory: a backend takes")
		ask("Yes, to 4", append(plan, "--free-memory=64GiB", "--backend-memory=10 MB")...)
		ask("No: the pools would just refill it", append(plan, "--free-memory=200MiB", "--backend-memory=10MB")...)
	})
}

func TestDuplicateWorkIsAReasonNotToRaiseTheLimit(t *testing.T) {
	t.Parallel()
	s := stage.Private(t, "postgres", server.Settings{"max_connections": "10"}).New(t)
	s.Repeat(6, s.Pool(s.App), s.Sleep(100*time.Millisecond)+" from items where id = 1")
	testdb.Eventually(t, "the workers", func() bool { return s.Backends(t) == 6 })
	testdb.Eventually(t, "the duplicates to be the reason", func() bool {
		r, text := examine(s, "--too-long=1m", "--dsn", s.DSN())
		t.Log(text)
		return strings.HasPrefix(r.Raise.Summary, "No: much of the work is duplicate")
	})
}

// Its logins would starve the other tests, so it runs alone.
func TestRedialsBehindALockAreNoOtherClientsStorm(t *testing.T) {
	stage.Each(t, nil, func(t *testing.T, site *stage.Site) {
		s := site.New(t)
		pool, flags := s.Instance(s.App, poolgate.Config{MaxConns: 20, Mode: poolgate.Observe})
		s.Session(s.App, "begin", stage.Update(1))
		s.Loop(12, 0, func(ctx context.Context, _ int) error {
			// The deadline starts after the login, so that the call reaches the lock however slow that is.
			conn, err := pool.DB().Conn(ctx)
			if err != nil {
				return err
			}
			defer conn.Close()
			ctx, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
			defer cancel()
			_, err = conn.ExecContext(ctx, stage.Update(1))
			return err
		})
		testdb.Eventually(t, "the first redials", func() bool { return pool.Gate().Stats().Conns.Dials > 24 })
		testdb.Eventually(t, "the lock to be blamed, and no other client", func() bool {
			r, text := examine(s, flags...)
			t.Log(text)
			return len(r.Findings) > 0 && r.Findings[0].Kind == lockChain && !strings.Contains(text, "Find that client")
		})
	})
}

func TestAWaitThatWasRoundedUpToTheLimitIsNoLockChain(t *testing.T) {
	for wait, want := range map[inspect.Seconds]bool{1: false, 2: true} {
		holder, waiter := &inspect.Backend{ID: 1}, &inspect.Backend{ID: 2, State: inspect.Locked}
		seen := &inspect.Server{
			Backends: []*inspect.Backend{holder, waiter},
			Locks:    []*inspect.Lock{{Backend: holder, Behind: []*inspect.Backend{waiter}, Blocks: 1, LongestWait: wait}},
		}
		if got := newExam(inspect.Window{{Server: &inspect.Server{}}, {Server: seen}}, time.Second).lockChain() != nil; got != want {
			t.Errorf("a wait of %v: a lock chain is %v, want %v", wait, got, want)
		}
	}
}

func TestLeadersAreNoAlarmAndHideNoLockChain(t *testing.T) {
	root := func(id uint64, state inspect.State, wait string, waiters int) *inspect.Lock {
		lock := &inspect.Lock{Backend: &inspect.Backend{ID: id, State: state, InState: 60}, Blocks: waiters, LongestWait: 60}
		for i := range uint64(waiters) {
			lock.Behind = append(lock.Behind, &inspect.Backend{ID: id + 1 + i, State: inspect.Locked, Wait: wait})
		}
		return lock
	}
	for want, locks := range map[string][]*inspect.Lock{
		"notice A lock chain: 4 sessions behind 2 root blockers.":   {root(10, inspect.Idle, "advisory", 2), root(20, inspect.Idle, "advisory", 2)},
		"critical A lock chain: 4 sessions behind 2 root blockers.": {root(10, inspect.Running, "advisory", 2), root(20, inspect.Running, "advisory", 2)},
		"critical A lock chain: 1 session behind 1 root blocker.":   {root(10, inspect.Idle, "User lock", 2), root(20, inspect.IdleInTx, "row", 1)},
	} {
		f := newExam(inspect.Window{{Server: &inspect.Server{Locks: locks}}}, time.Second).lockChain()
		if got := fmt.Sprint(f.Severity, " ", f.Summary); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestDialsAreTracedToTheirCause(t *testing.T) {
	// Twenty sessions come, wait for a lock or not, and go, in a second.
	advice := func(state inspect.State, connects float64, flow inspect.Flow) (next string) {
		during := &inspect.Server{}
		for id := range uint64(20) {
			during.Backends = append(during.Backends, &inspect.Backend{ID: id, State: state})
		}
		e := newExam(inspect.Window{{Server: &inspect.Server{}}, {Server: during}, {Server: &inspect.Server{MaxConnections: 100}}}, time.Second)
		e.rates.Connects, e.seconds, e.flow = connects, 1, flow
		for _, f := range e.findings() {
			if f.Kind == connectionStorm {
				next += fmt.Sprintf("%s: %.16s; ", f.Severity, f.Next)
			}
		}
		return next
	}
	const foreign, cutShort = "critical: Find that client; ", "warning: A call that is c; "
	for name, c := range map[string]struct{ got, want string }{
		"ours, cut short":            {advice(inspect.Locked, 25, inspect.Flow{Dials: 20, Abandoned: 20}), cutShort},
		"ours, not kept":             {advice(inspect.Idle, 20, inspect.Flow{Dials: 20}), "warning: Let their pools ; "},
		"ours beside a storm":        {advice(inspect.Locked, 200, inspect.Flow{Dials: 20, Abandoned: 20}), foreign + cutShort},
		"waiters, with no --admin":   {advice(inspect.Locked, 25, inspect.Flow{}), "warning: These are caller; "},
		"waiters beside a storm":     {advice(inspect.Locked, 200, inspect.Flow{}), foreign},
		"a storm, with no lock wait": {advice(inspect.Idle, 25, inspect.Flow{}), foreign},
	} {
		if c.got != c.want {
			t.Errorf("%s: got %q, want %q", name, c.got, c.want)
		}
	}
}

func TestARoleWithoutRightsIsToldWhatItCannotSee(t *testing.T) {
	t.Parallel()
	s := stage.Private(t, "postgres", nil).New(t)
	chain(s)
	r, text := examine(s, "--dsn", s.NewUser(t).DSN())
	stage.Want(t, text, "grant pg_monitor", "no --admin", "--free-memory", "--backend-memory")
	if len(r.Findings) == 0 || r.Findings[0].Kind != lockChain {
		t.Errorf("locks show without rights, but got:\n%s", text)
	}
}

func TestQueuesTooLongToReadAreALockChainAndNoSlowOperation(t *testing.T) {
	waiter := &inspect.Backend{State: inspect.Running, InState: 50, Query: "update items set note = ?"}
	s := &inspect.Server{MaxConnections: 5000, UnreadWaits: 2000, Backends: slices.Repeat([]*inspect.Backend{waiter}, 2000)}
	if found := newExam(inspect.Window{{Server: s}}, time.Second).findings(); len(found) != 1 || found[0].Kind != lockChain {
		t.Errorf("got %+v", found)
	}
}

func TestAHotLockIsFoundWhenTheLastSampleFallsBetweenTwoHolders(t *testing.T) {
	waiters := slices.Repeat([]*inspect.Backend{{ID: 2, State: inspect.Locked}}, 8)
	holder := &inspect.Backend{ID: 1, Ref: "1@a", State: inspect.Running}
	held := &inspect.Server{
		MaxConnections: 100, Backends: append([]*inspect.Backend{holder}, waiters...),
		Locks: []*inspect.Lock{{Backend: holder, Behind: waiters, Blocks: len(waiters)}},
	}
	between := &inspect.Server{MaxConnections: 100, Backends: waiters}
	found := newExam(inspect.Window{{Server: held}, {Server: between}}, time.Second).findings()
	if len(found) == 0 {
		t.Fatal("found nothing")
	}
	stage.Want(t, found[0].Summary, "A hot lock")
}

func TestTheDSNOfTheEnvironmentIsUsedAndNotShown(t *testing.T) {
	t.Setenv("POOLGATE_DSN", "postgres://me:"+stage.Secret+"@127.0.0.1:0/db")
	cmd := Command()
	if usage := cmd.UsageString(); strings.Contains(usage, stage.Secret) {
		t.Error(usage)
	}
	cmd.SetContext(t.Context())
	stage.Want(t, fmt.Sprint(cmd.RunE(cmd, nil)), "invalid port")
}

func TestBadInputNamesItsCause(t *testing.T) {
	t.Setenv("POOLGATE_ADMIN", "")
	for want, args := range map[string][]string{
		"say where to look":  nil,
		"only flags":         {"postgres://me:" + stage.Secret + "@127.0.0.1/db"},
		"want a size":        {"--free-memory=4096"},
		"--for is 0s":        {"--for=0s"},
		"servces":            {"--plan", stage.File(t, "servces: []")},
		"wants a PostgreSQL": {"--pgbouncer", "mysql://me:" + stage.Secret + "@127.0.0.1/db"},
	} {
		_, err := stage.Run(t, Command(), args...)
		stage.Want(t, fmt.Sprint(err), want)
	}
}
