package top

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
)

func once(s *stage.Stage, flags ...string) (v view, text string) {
	s.T.Helper()
	flags = append([]string{"--once", "--interval=200ms", "--dsn", s.Monitor.DSN()}, flags...)
	encoded, err := stage.Run(s.T, Command(), append(flags, "--json")...)
	s.Must(err)
	s.Must(json.Unmarshal([]byte(encoded), &v))
	text, err = stage.Run(s.T, Command(), flags...)
	s.Must(err)
	return v, text
}

// jam has a pool of three hold a chain of locks, with a fourth caller waiting.
func jam(s *stage.Stage, e server.Endpoint) []string {
	pool, flags := s.Instance(e, poolgate.Config{MaxConns: 3})
	root, err := pool.DB().BeginTx(poolgate.WithOperation(s.T.Context(), "root"), nil)
	s.Must(err)
	_, err = root.Exec(stage.Update(1))
	s.Must(err)
	s.Start(s.Begin(pool.DB(), stage.Update(2)), stage.Update(1))
	s.Start(pool.DB(), stage.Update(2))
	testdb.Eventually(s.T, "a full pool", func() bool { return pool.Gate().Stats().Running == 3 })
	s.Start(pool.DB(), "select 1")
	return flags
}

func queues(v view) (text string) {
	for _, l := range v.Layers {
		text += fmt.Sprintf("%d/%d ", l.Running, l.Waiting)
	}
	return text
}

func TestTheLockTreeLeadsToTheCallSite(t *testing.T) {
	t.Parallel()
	stage.Each(t, nil, func(t *testing.T, site *stage.Site) {
		t.Run("direct", func(t *testing.T) {
			s := site.New(t)
			flags := jam(s, s.App)
			s.WaitRunning(t, 2)
			v, text := once(s, flags...)
			if len(v.Locks) != 1 || v.Locks[0].Blocks != 2 || len(v.Locks[0].Waiters[0].Waiters) != 1 || queues(v) != "3/1 0/2 " {
				t.Fatalf("want a chain of three and one caller behind it:\n%s", text)
			}
			if h := v.Locks[0].Holder; h == nil || h.Operation != "root" || h.Probable {
				t.Errorf("the root's holder is %+v", h)
			}
			stage.Want(t, text, "blocks 2: ", "idle in tx", "shop top_test.go:", " top.jam [default]", "   └─ ", "update items set note = ? where id = ?")
		})
		t.Run("table lock", func(t *testing.T) {
			s := site.New(t)
			s.Begin(s.Pool(s.App), "select * from items")
			s.Start(s.Pool(s.Endpoint), "alter table items add column more int")
			s.WaitRunning(t, 1)
			if _, text := once(s); s.IsPostgres() {
				stage.Want(t, text, "blocks 1: ", "AccessExclusiveLock on public.items")
			} else if s.IsMySQL() {
				stage.Want(t, text, "blocks 1: ", "idle in tx", "└─ ", "table metadata lock")
				if strings.Contains(text, "hidden") {
					t.Errorf("the holder is not named:\n%s", text)
				}
			} else {
				stage.Want(t, text, "blocks 1: ", "table metadata lock", "not seen: who holds a table")
			}
		})
		t.Run("long queues", func(t *testing.T) {
			s := site.New(t)
			db := s.Pool(s.App)
			for id, waiters := range map[int]int{1: 12, 2: 10} {
				s.Begin(db, stage.Update(id))
				for range waiters {
					s.Start(db, stage.Update(id))
				}
			}
			testdb.Eventually(t, "each queue behind its own root", func() bool {
				v, _ := once(s)
				return len(v.Locks) == 2 && v.Locks[0].Blocks == 12 && v.Locks[1].Blocks == 10 && queues(v) == "0/22 "
			})
		})
		t.Run("no rights", func(t *testing.T) {
			s := site.New(t)
			s.Begin(s.Pool(s.App), "select 1")
			_, text := once(s, "--dsn", s.NewUser(t).DSN())
			stage.Want(t, text, "not seen: ", map[bool]string{true: "grant pg_monitor", false: "need PROCESS"}[s.IsPostgres()])
		})
		t.Run("an inserted row whose first waiter has left", func(t *testing.T) {
			s := site.New(t)
			db := s.Pool(s.App)
			const insert = "insert into items (id) values (6)"
			holder := s.Begin(db, insert)
			sessionID, impatient := "select connection_id()", "set innodb_lock_wait_timeout = 1"
			if s.IsPostgres() {
				sessionID, impatient = "select pg_backend_pid()", "set lock_timeout = '10ms'"
			}
			var want uint64
			s.Must(holder.QueryRow(sessionID).Scan(&want))
			if <-s.Start(s.Begin(db, impatient), insert) == nil {
				t.Fatal("the first waiter did not wait")
			}
			s.Start(db, insert)
			s.WaitRunning(t, 1)
			if v, text := once(s); len(v.Locks) != 1 || v.Locks[0].ID != want {
				t.Errorf("want %d as the root:\n%s", want, text)
			}
		})
		if site.IsMySQL() {
			t.Run("PROCESS alone", func(t *testing.T) {
				s := site.New(t)
				user := s.NewUser(t)
				s.Exec(t, "grant process on *.* to "+user.User)
				s.Begin(s.Pool(s.App), stage.Update(1))
				s.Start(s.Pool(s.App), stage.Update(1))
				s.WaitRunning(t, 1)
				_, text := once(s, "--dsn", user.DSN())
				stage.Want(t, text, "lock wait", "not seen: who holds a row lock: that needs SELECT on performance_schema")
			})
		}
		if !site.IsPostgres() {
			return
		}
		t.Run("behind PgBouncer", func(t *testing.T) {
			s := site.New(t)
			b := s.PgBouncer(t, server.PgBouncerOptions{PoolSize: 2})
			pool, flags := s.Instance(b.Endpoint, poolgate.Config{MaxConns: 3})
			s.Begin(pool.DB(), stage.Update(1))
			for range 4 {
				s.Start(pool.DB(), stage.Update(1))
			}
			s.WaitRunning(t, 1)
			v, text := once(s, append(flags, "--pgbouncer", b.DSN())...)
			if queues(v) != "3/2 2/1 0/1 " || v.Locks[0].Holder == nil || v.Locks[0].Holder.State != poolgate.StateIdleInTx || len(v.Holders) != 1 {
				t.Errorf("want a queue at each layer, and the root tied to its lease:\n%s", text)
			}
		})
		t.Run("hostile names", func(t *testing.T) {
			s := site.New(t)
			s.Begin(s.Pool(s.App), "select 1 as \"\x1b[2J\t\u009b\"")
			_, text := once(s)
			stage.Want(t, text, `\x1b[2J`)
		})
	})
}

func TestMariaDBNamesTheHolderOfATableLockWithItsInstrumentOn(t *testing.T) {
	t.Parallel()
	site := stage.Private(t, "mariadb", server.Settings{"performance_schema": "on", "performance_schema_instrument": "wait/lock/metadata/sql/mdl=on"})
	s := site.New(t)
	s.Begin(s.Pool(s.App), "select * from items")
	s.Start(s.Pool(s.App), "alter table items add column more int")
	s.WaitRunning(t, 1)
	if v, text := once(s, "--dsn", s.DSN()); len(v.Locks) != 1 || v.Locks[0].State != inspect.IdleInTx {
		t.Errorf("want the reader as the root:\n%s", text)
	}
}

func TestAHolderThatCannotBeSeenComesWithTheReason(t *testing.T) {
	t.Parallel()
	s := stage.Private(t, "mysql", server.Settings{"performance_schema": "off"}).New(t)
	s.Session(s.App, "begin", stage.Update(1))
	for _, waiter := range []struct{ statement, lock string }{{stage.Update(1), "(row)"}, {"truncate items", "(table metadata lock)"}} {
		s.Start(s.Session(s.App), waiter.statement)
		var text string
		testdb.Eventually(t, waiter.statement+" to wait", func() bool {
			_, text = once(s, "--dsn", s.DSN())
			return strings.Contains(text, waiter.lock)
		})
		// MariaDB lists row locks elsewhere.
		if waiter.lock != "(row)" || s.IsMySQL() {
			stage.Want(t, text, "a holder that cannot be seen: performance_schema is off")
		}
		if strings.Contains(text, "needs SELECT") || strings.Contains(text, "prepared") {
			t.Errorf("a false reason is given:\n%s", text)
		}
	}
}

func TestStatementsShowInEightyColumns(t *testing.T) {
	backend := func(id uint64, state inspect.State, query string) *inspect.Backend {
		return &inspect.Backend{
			ID: id, Ref: fmt.Sprint(id, "@0c1f5e77a2b9"), State: state, InState: 12, InTx: 12, Query: query,
			User: "checkout_service", Database: "shop_production", Client: "10.100.200.30:5000", Application: "checkout-7d9f8b6c5-x2x4z",
		}
	}
	columns := strings.Repeat(`"orders"."column", `, 8)
	root := backend(104711, inspect.IdleInTx, "update accounts set balance = ? where id = ?")
	waiter := backend(104712, inspect.Locked, "select "+columns+"id from accounts where id = $1 for update")
	v := &view{
		Locks:    []*inspect.Lock{{Backend: root, Blocks: 1, Waiters: []*inspect.Lock{{Backend: waiter}}}},
		Backends: []*inspect.Backend{root, waiter, backend(104713, inspect.Running, "UPDATE orders SET "+columns+"a = ? WHERE customer = ?")},
	}
	locks, backends, _ := strings.Cut((&screen{view: v, width: 80, height: 24}).frame(), "BACKEND")
	stage.Want(t, locks, "104711@0c1f5e77a2b9", root.Query, "104712 12s: select … from accounts where id = $1 for update")
	stage.Want(t, backends, root.Query, "select … from accounts where id = $1 for update", "UPDATE orders SET … WHERE customer = ?", "shop_production", "checkout_service@")
}

func TestASilentServerCostsOneTimeoutAndOneLogin(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	relay, dsn := db.Relay(t)
	sampler, err := inspect.Sources{DSN: dsn, Timeout: 2 * time.Second}.Open(t.Context(), "top")
	Must(t, err)
	defer sampler.Close()
	f := &feed{sampler: sampler}
	for range 3 {
		f.refresh(t.Context())
	}
	Equal(t, "connections for three refreshes", len(relay.Dials()), 1)
	relay.Freeze()
	stage.Want(t, fmt.Sprint(f.refresh(t.Context()).Unseen), "the database at "+relay.Addr())
	relay.Thaw()
	testdb.Eventually(t, "the server to be seen again", func() bool { return len(f.refresh(t.Context()).Layers) == 1 })
}

func TestAFrameFitsAnyTerminal(t *testing.T) {
	v := &view{}
	for i := range 100 {
		v.Layers = append(v.Layers, layer{Kind: instanceKind, Admitted: new(1.0), Refused: new(0.0), Waiting: 1})
		v.Unseen = append(v.Unseen, "an instance")
		v.Backends = append(v.Backends, &inspect.Backend{ID: uint64(1000 + i), State: inspect.Running, Query: strings.Repeat("é", 300)})
	}
	rowStart, sequence := regexp.MustCompile(`\x1b\[\d+;1H`), regexp.MustCompile(`\x1b\[\w*?[Km]`)
	for _, size := range [][2]int{{1, 1}, {80, 24}, {200, 500}} {
		s := &screen{view: v, width: size[0], height: size[1]}
		for _, key := range []string{"k", "\x1b[6~", "l", "h", "h"} {
			s.press(key)
			rows := rowStart.Split(s.frame(), -1)[1:]
			if len(rows) != s.height || slices.ContainsFunc(rows, func(row string) bool {
				return utf8.RuneCountInString(sequence.ReplaceAllString(row, "")) > s.width
			}) {
				t.Fatalf("%v: %q", size, rows)
			}
		}
	}
	s := &screen{view: v, width: 80, height: 24}
	stage.Want(t, s.frame(), "96 others", "97 more", "1000")
	s.down = 1000
	stage.Want(t, s.frame(), "1099")
}

// BenchmarkRefresh samples and draws 500 backends: 300 in a statement, 100 idle
// in a transaction, and 100 queued for one row.
func BenchmarkRefresh(b *testing.B) {
	settings := server.Settings{"max_connections": "520"}
	for _, name := range []string{"postgres", "mariadb"} {
		b.Run(name, func(b *testing.B) {
			s := stage.Private(b, name, settings).New(b)
			pool := s.Pool(s.App)
			s.Begin(pool, stage.Update(1))
			for i := range 499 {
				switch tx := s.Begin(pool); {
				case i < 300:
					s.Start(tx, fmt.Sprint(s.Sleep(time.Minute), " as ", "n", i, ", id, note from items where id = 2"))
				case i < 400:
					s.Start(tx, stage.Update(1))
				default:
					s.Must(<-s.Start(tx, "select * from items"))
				}
			}
			s.WaitRunning(b, 400)
			sampler, err := inspect.Sources{DSN: s.Monitor.DSN()}.Open(b.Context(), "top")
			s.Must(err)
			defer sampler.Close()
			f, worst := &feed{sampler: sampler}, time.Duration(0)
			for b.Loop() {
				b.StopTimer()
				time.Sleep(150 * time.Millisecond) // as between refreshes
				b.StartTimer()
				start := time.Now()
				v := f.refresh(b.Context())
				(&screen{view: v, width: 200, height: 50}).frame()
				if worst = max(worst, time.Since(start)); len(v.Backends) < 500 || len(v.Locks) == 0 || v.Locks[0].Blocks != 100 {
					b.Fatalf("saw %d backends and %d roots: %v", len(v.Backends), len(v.Locks), v.Unseen)
				}
			}
			b.ReportMetric(worst.Seconds()*1000, "worst-ms")
		})
	}
}
