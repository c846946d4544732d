package incident

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/top"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/fleet"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/sqlgate"
)

func run(s *stage.Stage, flags ...string) (string, error) {
	return stage.Run(s.T, Command(), append([]string{"--sample=1s", "--dsn", s.DSN(), "--owner=ana"}, flags...)...)
}

func ended(result <-chan error) bool { return len(result) > 0 }

// keyboard does something while the user thinks, and then types.
type keyboard struct {
	meanwhile func()
	io.Reader
}

func (k *keyboard) Read(p []byte) (int, error) {
	if k.meanwhile != nil {
		k.meanwhile()
		k.meanwhile = nil
	}
	return k.Reader.Read(p)
}

func interact(s *stage.Stage, k *keyboard, changes ...func(*options)) string {
	var out strings.Builder
	o := options{sources: inspect.Sources{DSN: s.DSN(), Timeout: time.Minute}, by: config.Author{Owner: "ana", Reason: "test"}, lasts: time.Minute, sample: time.Second}
	o.idleFor, o.p99 = 2*time.Second, time.Minute
	for _, change := range changes {
		change(&o)
	}
	err := o.run(s.T.Context(), k, &out)
	return fmt.Sprint(out.String(), err)
}

var rootRef = regexp.MustCompile(`blocks \d+: (\d+)(@\w+)`)

func TestOnlyWhatWasChosenIsStopped(t *testing.T) {
	t.Parallel()
	stage.Each(t, nil, func(t *testing.T, site *stage.Site) {
		t.Run("cancel", func(t *testing.T) {
			s := site.New(t)
			db := s.Pool(s.App)
			tx := s.Begin(db, stage.Update(1))
			blocker, bystander := s.Start(tx, s.Sleep(time.Minute)), s.Start(db, s.Sleep(time.Minute))
			s.Start(db, stage.Update(1))
			s.WaitRunning(t, 3)
			text, err := run(s, "--cancel=roots")
			s.Must(err)
			stage.Want(t, text, "> cancel ", "Nothing was changed")
			if ended(blocker) {
				t.Fatal("a plan cancelled a statement")
			}
			ref := strings.Join(rootRef.FindStringSubmatch(text)[1:], "")
			text, _ = run(s, "--cancel", ref, "--apply", "--verify=0")
			stage.Want(t, text, "done     cancel "+ref)
			testdb.Eventually(t, "the blocker's statement to end", func() bool { return ended(blocker) })
			if ended(bystander) {
				t.Error("the bystander was stopped too")
			}
		})
		t.Run("terminate", func(t *testing.T) {
			s := site.New(t)
			db := s.Pool(s.App)
			s.Begin(db, stage.Update(1))
			waiter := s.Start(db, stage.Update(1))
			s.WaitRunning(t, 1)
			text, err := run(s, "--apply", "--cancel=roots", "--verify=0")
			stage.Want(t, fmt.Sprint(text, err), "runs no statement to cancel", "no       waiting fell", "has not recovered")
			id := rootRef.FindStringSubmatch(text)[1]
			text, _ = run(s, "--apply", "--terminate", id, "--dsn", s.Monitor.DSN(), "--verify=0")
			if stage.Want(t, text, "WARNING: this role can stop only its own", "failed   terminate"); ended(waiter) {
				t.Fatal("the waiter got its lock too soon")
			}
			stage.Want(t, interact(s, &keyboard{Reader: strings.NewReader("y\n\n")}), "Nothing was changed")
			stage.Want(t, interact(s, &keyboard{Reader: strings.NewReader("y\nYes\r\n")}), "done     terminate", "yes      waiting fell")
			s.Must(<-waiter)
		})
		t.Run("a hot row has no root", func(t *testing.T) {
			s := site.New(t)
			db := s.Pool(s.App)
			s.Loop(20, 0, func(ctx context.Context, _ int) error {
				tx, err := db.BeginTx(ctx, nil)
				if err != nil {
					return err
				}
				_, err = tx.ExecContext(ctx, stage.Update(1))
				time.Sleep(50 * time.Millisecond)
				return errors.Join(err, tx.Commit())
			})
			// A holder that the machine stalls is a root for that run.
			testdb.Eventually(t, "a run that chooses nobody", func() bool {
				text, _ := run(s, "--terminate=roots")
				return strings.Contains(text, `"roots" chooses no backend`)
			})
		})
		t.Run("a long statement is not idleness", func(t *testing.T) {
			s := site.New(t)
			began := time.Now()
			s.Begin(s.Pool(s.App), stage.Update(1), s.Sleep(5*time.Second))
			text, err := run(s, "--terminate=idle-in-tx", "--idle-for=5s")
			s.Must(err)
			// On a stalled machine the session may really have been idle for so long.
			if time.Since(began) < 9*time.Second {
				stage.Want(t, text, `"idle-in-tx" chooses no backend`)
			}
		})
		t.Run("a backend that moved on", func(t *testing.T) {
			s := site.New(t)
			db := s.Pool(s.App)
			conn, err := db.Conn(t.Context())
			s.Must(err)
			s.Must(errors.Join(<-s.Start(conn, "begin"), <-s.Start(conn, stage.Update(1))))
			s.Start(db, stage.Update(1))
			s.WaitRunning(t, 1)
			text := interact(s, &keyboard{Reader: strings.NewReader("y\ny\n"), meanwhile: func() {
				for _, statement := range []string{"commit", "begin", stage.Update(2)} {
					OK(t, <-s.Start(conn, statement))
				}
			}})
			stage.Want(t, text, "skipped  terminate", "left alone")
			next, root := s.Start(conn, s.Sleep(time.Minute)), rootRef.FindStringSubmatch(text)
			text, _ = run(s, "--apply", "--cancel", root[1]+root[2], "--verify=0")
			stage.Want(t, text, "has moved on")
			_, err = run(s, "--apply", "--cancel", root[1])
			if stage.Want(t, fmt.Sprint(err), "it is no root blocker now"); ended(next) {
				t.Errorf("its next statement was stopped: %v", <-next)
			}
		})
	})
}

func TestLimitsAreOverridesThatExpire(t *testing.T) {
	t.Parallel()
	s := stage.Private(t, "postgres", nil).New(t)
	pool, flags := s.Instance(s.App, poolgate.Config{MaxConns: 20, Classes: map[poolgate.Class]poolgate.ClassConfig{
		"reports": {Priority: 150}, "tight": {Priority: 150, MaxConns: 1}, "search": {}, "migrations": {},
	}})
	s.Loop(1, 10*time.Millisecond, func(ctx context.Context, _ int) error { return pool.DB().PingContext(ctx) })
	s.Begin(s.Pool(s.App), "select * from items")
	migration := s.Start(s.Pool(s.Endpoint), "alter table items add column more int")
	policy := func() string {
		c := pool.Gate().Config()
		return fmt.Sprint(c.RetriesFrozen, c.Classes["reports"].MaxConns, c.Classes["tight"].MaxConns, c.Classes["search"].MaxConns,
			c.Classes[poolgate.Batch].Paused, c.Classes["migrations"].Paused)
	}
	const normal, limited = "false 0 1 0 false false", "true 2 1 0 true true"
	step := func(want string, more ...string) string {
		t.Helper()
		text, err := run(s, append(more, flags...)...)
		if err != nil || policy() != want {
			t.Fatalf("%v: got %v and the policy %q, want %q:\n%s", more, err, policy(), want, text)
		}
		return text
	}
	stage.Want(t, step(normal), "1. Freeze retries", "autoscaling", "2. Confirm the admin path", "> cap class reports at 2 on 1 instance, for 15m0s, owned by ana", "A migration")

	var r report
	s.Must(json.Unmarshal([]byte(step(limited, "--apply", "--json", "--cancel=migrations", "--p99=1m")), &r))
	if len(r.Checks) != 6 || !r.Applied || strings.Count(fmt.Sprint(r.Checks), " yes ") != 6 || <-migration == nil {
		t.Errorf("want six checks passed and the migration cancelled: %+v", r.Checks)
	}
	stage.Want(t, step(normal, "--undo", "--apply"), "set by ana")

	_, err := run(s, append(flags, "--apply", "--pause=bacth")...)
	if stage.Want(t, fmt.Sprint(err), `did you mean "batch"`); policy() != normal {
		t.Error("a mistyped plan was partly applied")
	}
	_, err = run(s, append(flags, "--apply", "--publish")...)
	if stage.Want(t, fmt.Sprint(err), "in a fleet"); policy() != normal {
		t.Error("a plan that cannot be published was partly applied")
	}
	text, _ := run(s, append(flags, "--apply", "--for=1s", "--verify=0")...)
	stage.Want(t, text, "done     pause class batch")
	testdb.Eventually(t, "the overrides to expire", func() bool { return policy() == normal })
}

// flakyStore stands for a fleet's table in a database that is in trouble.
type flakyStore struct {
	fleet.Store
	down atomic.Bool
}

func (s *flakyStore) Put(ctx context.Context, records ...fleet.Record) error {
	if s.down.Load() {
		return errors.New("the store is down")
	}
	return s.Store.Put(ctx, records...)
}

func TestPublishedLimitsReachLaterInstancesAndRaiseNoCap(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	s := (&stage.Site{DB: db}).New(t)
	store := &flakyStore{Store: fleet.NewTable(db.Observer)}
	member := func(reports int) (*poolgate.Gate, []string) {
		pool, err := sqlgate.Open(db.Driver(), db.DSN(), poolgate.Config{MaxConns: 40, Logger: slog.New(slog.DiscardHandler),
			Classes: map[poolgate.Class]poolgate.ClassConfig{"reports": {Priority: 150, MaxConns: reports}}})
		s.Must(err)
		t.Cleanup(func() { s.Must(pool.Close()) })
		manager := stage.Manage(t, pool.Gate())
		m, err := fleet.Join(t.Context(), pool.Gate(), fleet.Config{Budget: 200, MaxInstances: 3, Floor: 40, Store: store, Manager: manager})
		s.Must(err)
		t.Cleanup(func() { _ = m.Close() }) // its store may be down
		return pool.Gate(), stage.Serve(t, manager)
	}
	policy := func(gates ...*poolgate.Gate) (text string) {
		for _, g := range gates {
			c := g.Config()
			text += fmt.Sprint(c.RetriesFrozen, c.Classes["reports"].MaxConns, c.Classes[poolgate.Batch].Paused, ";")
		}
		return text
	}
	await := func(want string, gates ...*poolgate.Gate) {
		t.Helper()
		testdb.Eventually(t, "the policies "+want, func() bool { return policy(gates...) == want })
	}
	apply := func(flags ...string) string {
		text, err := stage.Run(t, Command(), append(flags, "--apply", "--sample=1s", "--verify=0", "--owner=ana")...)
		return fmt.Sprint(text, err)
	}
	tight, flags := member(1)
	wide, more := member(9)
	flags = append(flags, more...)

	store.down.Store(true)
	stage.Want(t, apply(append(flags, "--publish")...), "failed   publish", "the store is down")
	await("true 1 true;true 4 true;", tight, wide)

	store.down.Store(false)
	stage.Want(t, apply(append(flags, "--publish")...), `done     publish "cap class reports at 1"`)
	later, _ := member(9)
	await("true 1 true;true 1 true;true 1 true;", tight, wide, later)

	stage.Want(t, apply(append(flags, "--undo")...), "done     clear pause_class batch on 2 instances")
	await("false 1 false;false 9 false;false 9 false;", tight, wide, later)
}

func TestAnIdleTransactionIsStuckAtItsFirstWaiter(t *testing.T) {
	seenOnce := func(state inspect.State, seconds inspect.Seconds) bool {
		return isStuck(inspect.Root{Lock: &inspect.Lock{Backend: &inspect.Backend{Ref: "1@a", State: state, InState: seconds}, LongestWait: 0.01}})
	}
	Equal(t, "idle for long", seenOnce(inspect.IdleInTx, 3), true)
	Equal(t, "between two statements", seenOnce(inspect.IdleInTx, 0.01), false)
	Equal(t, "in a statement that may just have got the lock", seenOnce(inspect.Running, 3), false)
}

func TestAStandbyDoesNotCountAsWaiting(t *testing.T) {
	for wait, want := range map[string]int{"advisory": 0, "row": 1} {
		holder := &inspect.Backend{ID: 1, Ref: "1@a", State: inspect.IdleInTx, InState: 60}
		if wait == "advisory" {
			holder.State = inspect.Idle
		}
		waiter := &inspect.Backend{ID: 2, State: inspect.Locked, Wait: wait}
		window := inspect.Window{{Server: &inspect.Server{
			Backends: []*inspect.Backend{holder, waiter}, Locks: []*inspect.Lock{{Backend: holder, Behind: []*inspect.Backend{waiter}}},
		}}}
		Equal(t, "waiting for "+wait, (&walk{}).measure(window, inspect.Memory{}).waiting, float64(want))
	}
}

func TestASlowTailIsNoRecovery(t *testing.T) {
	t.Parallel()
	s := (&stage.Site{DB: testdb.Postgres(t)}).New(t)
	pool, flags := s.Instance(s.Endpoint, poolgate.Config{MaxConns: 4})
	s.Repeat(1, pool.DB(), s.Sleep(100*time.Millisecond))
	testdb.Eventually(t, "a call to end", func() bool { return pool.Gate().Stats().Hold.Count > 0 })
	text, err := run(s, append(flags, "--apply", "--verify=0", "--p99=50ms")...)
	stage.Want(t, fmt.Sprint(text, err), "no       tail latency recovered", "has not recovered")
}

func TestAPlanWithoutALoginFails(t *testing.T) {
	t.Parallel()
	stage.Each(t, server.Settings{"max_connections": "10"}, func(t *testing.T, site *stage.Site) {
		s := site.New(t)
		_, instance := s.Instance(s.App, poolgate.Config{MaxConns: 1})
		wrong := s.Monitor
		wrong.Password = "wrong"
		for _, flags := range [][]string{{"--dsn", s.Monitor.DSN()}, append(instance, "--dsn", wrong.DSN())} {
			// A session that is slow to exit may free a slot after the server has filled.
			testdb.Eventually(t, "both commands to fail", func() bool {
				for s.Pool(s.App).PingContext(t.Context()) == nil {
					continue
				}
				_, planErr := run(s, flags...)
				_, topErr := stage.Run(t, top.Command(), append(flags, "--once", "--interval=200ms")...)
				return strings.Count(fmt.Sprint(planErr, topErr), "1 source gave no answer") == 2
			})
		}
	})
}

func TestVerificationFailsOnEachKindOfHarm(t *testing.T) {
	well := func() figures {
		return figures{
			Snapshot: &inspect.Snapshot{Server: &inspect.Server{MaxConnections: 100, Connections: 10}, Instances: []*inspect.Instance{{}}},
			flow:     inspect.Flow{Completed: 100}, rates: inspect.Totals{Completed: 100}, counted: true, p99: 0.1, memory: inspect.Memory{Free: 8 << 30},
		}
	}
	for name, c := range map[string]struct {
		harm func(*figures)
		want string
	}{
		"none":         {func(*figures) {}, "yes yes yes yes yes yes"},
		"refusals":     {func(f *figures) { f.flow.Refused = 1 }, "no yes yes yes yes yes"},
		"waiting":      {func(f *figures) { f.waiting = 3 }, "yes no yes yes yes yes"},
		"cut short":    {func(f *figures) { f.flow.Abandoned = 50 }, "yes yes no yes yes yes"},
		"a full house": {func(f *figures) { f.Server.Connections = 100 }, "no yes yes yes no yes"},
		"a long tail":  {func(f *figures) { f.p99 = 3 }, "yes yes yes no yes yes"},
		"a long wait":  {func(f *figures) { f.longestWait = 3 }, "yes yes yes no yes yes"},
		"no latency":   {func(f *figures) { f.p99 = 0 }, "yes yes yes unknown yes yes"},
		"silence":      {func(f *figures) { f.Silent = 1 }, "yes yes yes yes no yes"},
		"spills":       {func(f *figures) { f.rates.Spills = 20 }, "yes yes yes yes yes no"},
		"memory":       {func(f *figures) { f.memory.Free = 1 << 30 }, "yes yes yes yes yes no"},
	} {
		after := well()
		after.Instances[0].CanChange = true
		c.harm(&after)
		var got []string
		for _, check := range judge(well(), after, 1) {
			got = append(got, check.Answer)
		}
		Equal(t, name, strings.Join(got, " "), c.want)
	}
}
