package differential

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/lab/testdb"
)

const steps = 40

// A side is one run of a program, on one pool.
type side struct {
	settings
	pool
	kind    *kind
	dialect *dialect
	db      *database
	leader  *side // the run to match; nil in the first run

	rng      *rand.Rand
	number   int       // of the present step
	root     *handle   // the pool
	handles  []*handle // all the others
	limit    int       // the size, or less after SetMaxOpenConns
	tuned    bool      // a limit on open or idle connections was set since the last resync
	racy     bool      // the step's effects are a race
	leaked   bool      // a panic has cost the bare pool a connection
	keptStmt bool      // pgxgate's DB has prepared a Stmt

	results   []string
	unordered bool     // the step's hooks run on several goroutines
	committed []string // ids of the rows seen so far
	ending    string   // both sides of the point that differs

	rejectReleased atomic.Bool

	mu                   sync.Mutex
	step                 string
	transcript           []point
	failure              *failure
	hookCalls, lateCalls []string
	preparedFor          map[string]any // the call whose hook last prepared each session
	seen                 []string       // session ids
	// Half a second after pgxpool loses a session it reorders the idle ones, so
	// from then on its sessions are counted but not told apart.
	shuffled bool
}

// play runs the program of a seed, and leaves the database empty.
func play(t *testing.T, k *kind, db *database, seed uint64, leader *side) *side {
	s := &side{kind: k, dialect: k.dialect, db: db, leader: leader, preparedFor: map[string]any{}}
	s.rng = rand.New(rand.NewPCG(seed, 0))
	s.settings = settings{
		size:     pick(s, 1, 2, 3, 3),
		mode:     pick(s, poolgate.Enforce, poolgate.Enforce, poolgate.Observe, poolgate.Off),
		network:  pick(s, "direct", "tls", "relay", "slow"),
		hooks:    s.oneIn(2),
		tracer:   s.oneIn(2),
		ping:     s.oneIn(2),
		execMode: pick(s, pgx.QueryExecModeCacheStatement, pgx.QueryExecModeCacheStatement, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol),
	}
	if (k == pgxPool || k == pgxDB) && s.oneIn(8) {
		s.minConns = 1
	}
	if db.relay == nil {
		s.network = "direct"
	} else {
		db.relay.SlowHandshakes(map[string]time.Duration{"slow": 40 * time.Millisecond}[s.network])
	}
	s.open(leader != nil && !*bothBare)
	s.limit, s.root = s.size, &handle{name: "pool", v: s.sql}
	if k == pgxPool {
		s.root.v = s.pgx
	}

	s.watch(spawn(func() { s.run(seed) }))

	closed := spawn(func() {
		s.releaseAll()
		if s.sql != nil {
			_ = s.sql.Close()
		}
		s.close()
	})
	if !s.leaked { // else pgxpool's Close never returns
		ended(closed, *patience)
	}
	if db.relay != nil {
		db.relay.Thaw()
		testdb.Eventually(t, "the program's sessions to end", func() bool {
			db.kill(db.all)
			return db.sessions() == 0
		})
	} else if db.sessions() > 0 { // only a new file is rid of them
		*db = *k.dialect.database(t)
	}
	must(db.observer.Exec("delete from item"))
	return s
}

// watch waits for a program to end, or to be stuck in a step.
func (s *side) watch(done <-chan struct{}) {
	for last := -1; !ended(done, 2**patience); {
		s.mu.Lock()
		points := len(s.transcript)
		s.mu.Unlock()
		if points == last {
			s.setFailure(failure{got: "a call that hangs", want: "its return"})
			return
		}
		last = points
	}
}

func (s *side) run(seed uint64) {
	defer func() {
		if r := recover(); r != nil {
			s.ending = string(debug.Stack())
			s.setFailure(failure{got: fmt.Sprint("panic: ", r), certain: true})
		}
	}()
	s.begin("open")
	s.await("MinConns sessions", func() bool { return s.db.sessions() >= s.minConns })
	s.settle()
	for s.number = 1; s.number <= steps; s.number++ {
		// Each step has its own stream, so that a race in one cannot change the next.
		s.rng = rand.New(rand.NewPCG(seed, uint64(s.number)))
		name := pick(s, slices.Sorted(maps.Keys(scenes))...)
		if s.oneIn(4) && !s.root.closed && !leftOut(name) && scenes[name].fits(s) {
			s.playScene(name)
		} else {
			s.callMethod()
		}
		s.finishStep()
		if s.minConns > 0 && s.shuffled { // pgxpool will redial on a timer
			return
		}
		if s.root.closed && s.oneIn(3) {
			break
		}
	}
	s.begin("close")
	s.releaseAll()
	s.settle()
	if s.sql != nil {
		s.note(s.sql.Close())
	}
	s.close()
	if s.db.file != "" {
		s.note("sessions as Close returns:", s.db.sessions())
	}
	s.settle()
}

func (s *side) begin(step string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure != nil {
		runtime.Goexit()
	}
	s.step = step
}

func (s *side) finishStep() {
	if s.racy {
		s.resync()
		s.settleResults()
	} else {
		s.settle()
	}
}

// end compares the step's results, and ends the program.
func (s *side) end() {
	s.settleResults()
	runtime.Goexit()
}

// unpredictable drops the step's results so far, and has the pools resynced.
func (s *side) unpredictable() { s.results, s.racy = nil, true }

// resync brings a pool to a known state after a race: full of idle sessions,
// with no rows and no cached statements. On the way it shows that no connection
// or lease was lost.
func (s *side) resync() {
	if s.root.closed {
		s.end()
	}
	results := s.results
	s.releaseAll()
	s.allowKill()
	// Bare pgxpool can spend 15 seconds on closing an interrupted connection.
	if s.gate == nil && s.pgx != nil && !eventually(time.Second, func() bool { return s.busy() == 0 }) {
		s.db.kill(s.db.all)
	}
	s.awaitReturns()
	s.resize(0)
	if s.sql != nil && s.kind != pgxDB {
		s.sql.SetMaxIdleConns(s.size)
	}
	// Twice, because pgx's stdlib pings a session at its first reuse.
	for range 2 {
		s.await("every connection to work", func() bool {
			conns, release, err := s.pinAll()
			defer s.awaitReturns()
			defer release()
			var ids []string
			for _, c := range conns {
				var id string
				if c.row(s.context(), "select "+s.dialect.session).Scan(&id) == nil && c.forget(s.context()) == nil {
					ids = append(ids, id)
				}
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			s.seen = ids
			return err == nil && len(ids) == s.size
		})
	}
	s.await("as many sessions as the cap", func() bool {
		s.allowKill()
		n := s.db.sessions()
		return n == s.size || s.gate != nil && n == s.size+s.spare()
	})
	must(s.db.observer.Exec("delete from item"))
	s.results, s.committed, s.racy, s.tuned = results, nil, false, false
}

// resize calls SetMaxOpenConns, which on a gated pool cannot raise the cap.
func (s *side) resize(n int) {
	if s.limit = n; n <= 0 || n > s.size {
		s.limit = s.size
	}
	if s.gate == nil && s.pgx == nil {
		n = s.limit
	}
	if s.sql != nil {
		s.sql.SetMaxOpenConns(n)
	}
}

// pinAll takes every connection.
func (s *side) pinAll() (conns []querier, release func(), err error) {
	var releases []func()
	for range s.limit {
		conn, release, pinErr := s.querier().pin(s.context())
		if err = pinErr; err != nil {
			break
		}
		conns, releases = append(conns, conn), append(releases, release)
	}
	return conns, func() {
		for i, release := range releases {
			release()
			s.awaitRelease(len(releases) - i - 1)
		}
	}, err
}

// awaitRelease keeps releases in order, which pgxpool's hook would not.
func (s *side) awaitRelease(stillHeld int) {
	if s.pgx != nil && s.hooks {
		eventually(*patience, func() bool { return s.busy() <= stillHeld })
		// A gate may end the lease first. Its pool's counters are only a hint.
		eventually(100*time.Millisecond, func() bool { return s.tuned || int(s.pgx.Stat().AcquiredConns()) <= stillHeld })
	}
}

// A handle is the pool or something that came from it.
type handle struct {
	name      string
	v         any
	parent    *handle
	holds     bool   // it has a connection of its own
	exclusive bool   // its parent must not be used while it is open
	release   func() // ends it
	closed    bool
	text      statement // of a *sql.Stmt
}

func (s *side) querier() querier { return querier{s.root.v} }

func (s *side) held() (n int) {
	for _, h := range s.handles {
		if h.holds && !h.closed {
			n++
		}
	}
	return n
}

// usable reports whether a call on h would not wait for another handle.
func (s *side) usable(h *handle) bool {
	if h == s.root {
		return s.held() < s.limit || h.closed
	}
	switch h.v.(type) {
	case *pgxpool.Conn, *openRows:
		if h.closed {
			return false
		}
	}
	for _, other := range s.handles {
		if other.parent == h && other.exclusive && !other.closed {
			return false
		}
	}
	return h.holds || h.exclusive || s.usable(h.parent)
}

// holder returns the handle whose connection h runs on, or nil.
func (h *handle) holder() *handle {
	for h != nil && !h.holds {
		h = h.parent
	}
	return h
}

func (s *side) releaseChildren(h *handle) {
	for _, child := range slices.Backward(s.handles) {
		if child.parent == h {
			s.release(child)
		}
	}
}

func (s *side) release(h *handle) {
	s.releaseChildren(h)
	if !h.closed {
		h.closed = true
		h.release()
		s.awaitRelease(s.held())
	}
}

func (s *side) releaseAll() {
	// Statements go last: closing one waits for the connections that it is on.
	for _, h := range slices.Backward(s.handles) {
		if h.holds {
			s.release(h)
		}
	}
	s.releaseChildren(s.root)
	s.handles = nil
}

// callMethod calls a random method of a random handle.
func (s *side) callMethod() {
	for {
		h := s.root
		if len(s.handles) > 0 && !s.oneIn(3) {
			h = pick(s, s.handles...)
		}
		if h.closed && h != s.root && !s.oneIn(5) || !s.usable(h) {
			continue
		}
		var names []string
		for m := range reflect.TypeOf(h.v).Methods() {
			names = append(names, m.Name)
		}
		name := pick(s, names...)
		step := fmt.Sprintf("%T.%s", h.v, name)[1:]
		if h == s.root && name == "Close" && !s.oneIn(4) || leftOut(step) {
			continue
		}
		s.call(h, name, step)
		return
	}
}

func (s *side) playScene(name string) {
	s.begin("releasing everything")
	s.releaseAll()
	// With limits of its own, a bare *sql.DB keeps connections from its
	// pgxpool's waiters and hooks.
	s.racy = s.kind == pgxDB && s.tuned
	s.finishStep()
	s.begin(name)
	scenes[name].play(s)
}

func leftOut(step string) bool { return must(regexp.MatchString(*without, step)) }

// farDeadline is a deadline that no program reaches.
var farDeadline = time.Now().Add(1000 * time.Hour)

// context returns a context that names the present step.
func (s *side) context() context.Context {
	return context.WithValue(context.Background(), callKey{}, s.number)
}

func (s *side) oneIn(n int) bool { return s.rng.IntN(n) == 0 }

func pick[T any](s *side, from ...T) T { return from[s.rng.IntN(len(from))] }

// spawn runs f on a goroutine, and closes the channel when that ends.
func spawn(f func()) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	return done
}

func ended(done <-chan struct{}, limit time.Duration) bool {
	select {
	case <-done:
		return true
	case <-time.After(limit):
		return false
	}
}
