package diagnosis_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/diagnosis"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/breaker"
	"github.com/poolgate/poolgate/internal/gate/sched"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

var seeds = flag.Int("seeds", 15, "real gates to try, each with 200 drawn snapshots")

const ms = time.Millisecond

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func total(counts []uint64) (n float64) {
	for _, c := range counts {
		n += float64(c)
	}
	return n
}

var digit = regexp.MustCompile(`\d`)

var patterns = map[string]*regexp.Regexp{}

// contradiction returns what the snapshot does not bear out in d. Each figure must be accounted for.
func contradiction(v *gate.Vitals, d diagnosis.Diagnosis) error {
	var all gate.Counts
	var leaked int
	var longest time.Duration
	for _, op := range v.Operations {
		all.Add(&op.Recent)
		leaked, longest = leaked+op.Leaked.Count, max(longest, op.LongestWait)
	}
	var errs []error
	rest := d.Sentence
	claim := func(pattern string, holds func(quoted string) bool) {
		if patterns[pattern] == nil {
			patterns[pattern] = regexp.MustCompile(pattern)
		}
		if m := patterns[pattern].FindStringSubmatch(rest); m != nil {
			if rest = strings.Replace(rest, m[0], "", 1); !holds(strings.Join(m[1:], " ")) {
				errs = append(errs, fmt.Errorf("%q is false", m[0]))
			}
		}
	}
	is := func(format string, args ...any) func(string) bool {
		return func(quoted string) bool { return quoted == fmt.Sprintf(format, args...) }
	}
	near := func(quoted string, want float64) bool {
		return math.Abs(Got(strconv.ParseFloat(quoted, 64))-want) <= 0.5001
	}
	rate := func(n float64) func(string) bool {
		return func(quoted string) bool { return near(quoted, n/v.Window.Seconds()) }
	}
	ofOne := func(holds func(*gate.OperationVitals, string) bool) func(string) bool {
		return func(quoted string) bool {
			return slices.ContainsFunc(v.Operations, func(op gate.OperationVitals) bool {
				return (d.Operation == "" || op.Name == d.Operation) && holds(&op, quoted)
			})
		}
	}
	const span = `([\d.hmµs]*s)`
	claim(`The pool is full`, func(string) bool { return v.Running >= v.Limit })
	claim(`the rest flows`, ofOne(func(op *gate.OperationVitals, _ string) bool {
		return op.Recent.Finished > 0 && !slices.Contains(v.Paused, op.Class)
	}))
	claim(`(\d+) of (\d+) connections in use`, is("%d %d", v.Running, v.Limit))
	claim(`(\d+) of (\d+) connections look leaked`, is("%d %d", leaked, v.Limit))
	claim(`taken `+span+` ago by (\S+)\.`, ofOne(func(op *gate.OperationVitals, q string) bool {
		return op.Leaked.Count > 0 && q == diagnosis.Round(op.Leaked.Worst.Age)+" "+op.Leaked.Worst.Site
	}))
	claim(`stuck on (\d+) of (\d+) connections, for up to `+span, ofOne(func(op *gate.OperationVitals, q string) bool {
		return q == fmt.Sprint(op.Stuck.Count, v.Limit)+" "+diagnosis.Round(op.Stuck.Longest)
	}))
	claim(`session (\d+)`, ofOne(func(op *gate.OperationVitals, q string) bool {
		return op.Cause.Blocker != nil && q == fmt.Sprint(op.Cause.Blocker.ID)
	}))
	claim(`holds (\d+) of (\d+) connections`, ofOne(func(op *gate.OperationVitals, q string) bool { return q == fmt.Sprint(op.Running, v.Limit) }))
	claim(`slow: `+span, ofOne(func(op *gate.OperationVitals, q string) bool {
		return op.Recent.Finished > 0 && q == diagnosis.Round(op.Recent.Hold/time.Duration(op.Recent.Finished))
	}))
	claim(`spends (\d+)%`, ofOne(func(op *gate.OperationVitals, q string) bool {
		return near(q, 100*(op.Recent.Hold-op.Recent.SQL).Seconds()/op.Recent.Hold.Seconds())
	}))
	claim(`but (\d+)% of its calls`, ofOne(func(op *gate.OperationVitals, q string) bool {
		return near(q, min(100, 100*float64(op.Recent.Abandoned+op.Recent.TimedOut)/float64(op.Recent.Finished)))
	}))
	claim(`finished nothing in `+span, ofOne(func(op *gate.OperationVitals, q string) bool {
		return op.Recent.Finished == 0 && q == diagnosis.Round(v.Window)
	}))
	claim(`in the last `+span, is("%s", diagnosis.Round(v.Window)))
	claim(`keep (\d+) connections busy`, func(q string) bool { return near(q, v.Demand) })
	claim(`there are (\d+)`, is("%d", v.Limit))
	claim(`beyond (\d+) conn`, func(q string) bool { return q == fmt.Sprint(v.Limit) && v.Limit < v.MaxConns })
	claim(`instance is held to (\d+)`, is("%d", v.MaxConns))
	claim(`been held to \D+(\d+)`, ofOne(func(op *gate.OperationVitals, q string) bool {
		return slices.Contains(op.Sizes[:], int32(Got(strconv.Atoi(q))))
	}))
	claim(`Now (\d+) calls? \w+ waiting, for up to `+span, is("%d %s", v.Waiting, diagnosis.Round(longest)))
	claim(`(\d+) calls are refused`, rate(total(all.Refused[:])))
	claim(`(\d+) calls would be refused`, rate(total(all.WouldRefuse[:])))
	claim(`(\d+) calls time out`, rate(float64(all.Abandoned+all.TimedOut)))
	claim(`few calls are refused`, func(string) bool { return total(all.Refused[:]) > 0 })
	claim(`\(\S+_test.go:\d+\)|\S+_test\.\S+`, func(string) bool { return true }) // call sites are no figures
	claim(`\(\S+_test.go:\d+\)`, func(string) bool { return true })
	if digit.MatchString(rest) || strings.Contains(rest, "NaN") || strings.Contains(rest, "%!") {
		errs = append(errs, fmt.Errorf("nothing bears out %q", rest))
	}
	if calm := d.Kind == diagnosis.None; calm != (d.Level == diagnosis.OK) || d.Kind == diagnosis.Operator && d.Level == diagnosis.Trouble {
		errs = append(errs, errors.New("the level and the kind disagree"))
	}
	return errors.Join(errs...)
}

func draw(r *rand.Rand) *gate.Vitals {
	rarely := func(n int) int { return pick(r, 0, 0, 0, 0, r.IntN(n+1)) }
	v := &gate.Vitals{Window: time.Second + time.Duration(r.IntN(4000))*ms, Enforce: r.IntN(5) > 0, Draining: r.IntN(50) == 0}
	v.Limit = pick(r, 1, 2, 8, 20, 200)
	v.MaxConns = v.Limit + rarely(10)
	v.Configured, v.Demand, v.Conns.Open = v.MaxConns+rarely(10), r.Float64()*3*float64(v.Limit), r.IntN(v.Limit+1)
	v.Conns.Connecting = rarely(v.Conns.Open)
	if r.IntN(20) == 0 {
		v.Conns.LastDialError, v.DialErrors, v.Conns.Breaker = errors.New("refused"), uint64(r.IntN(3)), pick(r, breaker.Closed, breaker.HalfOpen, breaker.Open)
	}
	if r.IntN(10) == 0 {
		v.Fleet, v.StoreError = "shop", errors.New("no answer")
	}
	v.Paused = pick(r, nil, nil, nil, []string{"batch"}, []string{"batch", "critical", "default"})
	for _, name := range []string{"pay", "browse", "export"}[:r.IntN(4)] {
		op := gate.OperationVitals{Name: name, Class: pick(r, "default", "critical", "batch"), Waiting: rarely(60)}
		op.Running = pick(r, v.Limit-v.Running, r.IntN(v.Limit-v.Running+1))
		v.Running, v.Waiting = v.Running+op.Running, v.Waiting+op.Waiting
		if op.Waiting > 0 {
			op.LongestWait = pick(r, ms, 200*ms, 5*time.Second)
		}
		if n := rarely(op.Running); n > 0 {
			op.Leaked = gate.Suspects{Count: n, Longest: 11 * time.Second, Worst: &gate.Holder{Site: "cart.go", Age: 12 * time.Second}}
		}
		if n := rarely(op.Running - op.Leaked.Count); n > 0 {
			op.Stuck = gate.Suspects{Count: n, Locked: rarely(n), Longest: 3 * time.Second, Worst: &gate.Holder{State: pick(r, gate.InSQL, gate.IdleInTx)}}
			if op.Stuck.Abnormal = pick(r, n, op.Stuck.Locked); op.Stuck.Locked > 0 {
				op.Cause.Lock, op.Cause.Blocker = "row", pick(r, nil, &gate.Blocker{ID: r.Uint64()})
			}
		}
		c := &op.Recent
		c.Finished = pick[uint64](r, 0, 3, 1000)
		c.Abandoned, c.TimedOut = uint64(rarely(int(c.Finished))), uint64(rarely(rarely(5)))
		c.HeldUp = pick(r, c.Abandoned+c.TimedOut, c.Abandoned+c.TimedOut, 0)
		c.Hold, c.Wait = time.Duration(c.Finished)*pick(r, ms, 30*ms, time.Second), time.Duration(c.Finished)*pick(r, 0, 0, 10*ms, time.Second)
		c.SQL = c.Hold / pick[time.Duration](r, 1, 1, 10)
		code := 1 + r.IntN(int(gate.CodeCount)-1)
		if c.Refused[code] = uint64(rarely(500)); !v.Enforce {
			c.Refused, c.WouldRefuse = c.WouldRefuse, c.Refused
		}
		limit := r.IntN(int(gate.LimitCount))
		if c.Bounds[limit] = uint64(op.Waiting) + c.Refused[code]; c.Bounds[limit] > 0 {
			op.Sizes[limit] = r.Int32N(8)
		}
		v.Operations = append(v.Operations, op)
	}
	return v
}

// leastLevel is what the symptoms call for, whatever their cause.
func leastLevel(v *gate.Vitals) diagnosis.Level {
	level := diagnosis.OK
	for _, op := range v.Operations {
		c, paused := &op.Recent, slices.Contains(v.Paused, op.Class)
		failed, shed := c.Abandoned+c.TimedOut, c.Refused[sched.Shed]+c.Refused[sched.Expired]+c.Refused[sched.Doomed]
		grave := !paused && (op.LongestWait >= time.Second || shed > 1 && 10*shed > c.Finished) ||
			op.Stuck.Locked > 1 || op.Stuck.Abnormal > 1 && 2*op.Stuck.Abnormal >= v.Limit ||
			c.HeldUp > 1 && 10*c.HeldUp > c.Finished
		switch {
		case grave && op.Class != "batch":
			return diagnosis.Trouble
		case grave, op.Stuck.Count+op.Leaked.Count > 0, 10*failed > c.Finished, shed > 0, v.StoreError != nil:
			level = diagnosis.Notice
		}
	}
	return level
}

func below(a, b diagnosis.Level) bool {
	order := []diagnosis.Level{diagnosis.OK, diagnosis.Notice, diagnosis.Trouble}
	return slices.Index(order, a) < slices.Index(order, b)
}

func TestNoDrawnSnapshotIsPlayedDownOrMisquoted(t *testing.T) {
	kinds := map[diagnosis.Kind]bool{}
	for seed := range uint64(*seeds * 200) {
		v := draw(rand.New(rand.NewPCG(seed, 0)))
		d := diagnosis.Of(v)
		if err := contradiction(v, d); err != nil || below(d.Level, leastLevel(v)) {
			t.Fatalf("seed %d: %v; want at least %s:\n%+v\n%+v", seed, err, leastLevel(v), d, v)
		}
		if slices.Reverse(v.Operations); diagnosis.Of(v) != d {
			t.Fatalf("seed %d: the order of the operations matters", seed)
		}
		kinds[d.Kind] = true
	}
	Equal(t, "kinds seen", len(kinds), 15)
}

// service is a real gate in fake time. It keeps its own account of what callers go through.
type service struct {
	*poolgate.Gate
	t      *testing.T
	engine *gate.Gate
	group  *gate.Group
	calls  sync.WaitGroup
	ctx    context.Context

	mu      sync.Mutex
	hold    map[string]time.Duration
	waiting map[*time.Time]bool
	holding map[*time.Time]bool
	ended   []outcome
	log     []string
}

type outcome struct {
	at   time.Time
	lost bool
}

func (s *service) Write(line []byte) (int, error) {
	if strings.Contains(string(line), "trouble") {
		s.locked(func() { s.log = append(s.log, string(line)) })
	}
	return len(line), nil
}

func (s *service) logged() (lines []string) {
	s.locked(func() { lines = slices.Clone(s.log) })
	return lines
}

func (s *service) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func withService(t *testing.T, cfg poolgate.Config, test func(*service)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		s := &service{t: t, ctx: ctx, hold: map[string]time.Duration{}, waiting: map[*time.Time]bool{}, holding: map[*time.Time]bool{}}
		cfg.Logger = slog.New(slog.NewTextHandler(s, nil))
		s.Gate = Got(poolgate.New(cfg))
		s.engine = (*gate.Gate)(s.Gate)
		s.group = s.engine.NewGroup(nil)
		defer s.calls.Wait()
		defer s.Close()
		defer stop()
		test(s)
	})
}

func (s *service) takes(name string, hold time.Duration) { s.locked(func() { s.hold[name] = hold }) }

// offer starts a call at each interval.
func (s *service) offer(name string, every, hold, patience time.Duration) {
	s.takes(name, hold)
	s.calls.Go(func() {
		for ; s.ctx.Err() == nil; time.Sleep(every) {
			s.calls.Go(func() { s.call(name, patience) })
		}
	})
}

// call runs the operation "batch" in that class.
func (s *service) call(name string, patience time.Duration) {
	ctx, cancel := context.WithTimeout(poolgate.WithOperation(s.ctx, name), patience)
	defer cancel()
	if name == "batch" {
		ctx = poolgate.WithClass(ctx, poolgate.Batch)
	}
	s.callWith(ctx, name)
}

func (s *service) callWith(ctx context.Context, name string) {
	since, hold := time.Now(), time.Duration(0)
	s.locked(func() { s.waiting[&since] = true })
	lease, err := s.group.Acquire(ctx)
	s.locked(func() {
		delete(s.waiting, &since)
		since, hold, s.holding[&since] = time.Now(), s.hold[name], true
	})
	if err == nil {
		lease.SetState(gate.InSQL)
		select {
		case <-time.After(hold):
		case <-ctx.Done():
			err = ctx.Err()
			lease.Abandon()
		}
		lease.Release()
	}
	s.locked(func() {
		delete(s.holding, &since)
		s.ended = append(s.ended, outcome{time.Now(), err != nil})
	})
}

// after lets time pass, and returns a diagnosis that agrees with its snapshot.
func (s *service) after(d time.Duration) diagnosis.Diagnosis {
	s.t.Helper()
	time.Sleep(d)
	synctest.Wait()
	s.engine.Load() // a look lets the scheduler decide, and its callers must hear of that
	synctest.Wait()
	v := s.engine.Vitals()
	found := diagnosis.Of(v)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := contradiction(v, found); err != nil || v.Running != len(s.holding) || v.Waiting != len(s.waiting) {
		s.t.Fatalf("%v, with %d running and %d waiting:\n%+v\n%+v", err, len(s.holding), len(s.waiting), found, v)
	}
	return found
}

// suffering is the level that the callers' own account calls for.
func (s *service) suffering() diagnosis.Level {
	s.mu.Lock()
	defer s.mu.Unlock()
	older := func(calls map[*time.Time]bool, age time.Duration) (n int) {
		for since := range calls {
			if time.Since(*since) > age {
				n++
			}
		}
		return n
	}
	ended, lost := 0, 0
	for _, o := range slices.Backward(s.ended) {
		if time.Since(o.at) > 5*time.Second {
			break
		}
		if ended++; o.lost && time.Since(o.at) < 3*time.Second {
			lost++
		}
	}
	switch {
	case older(s.waiting, time.Second) > 0, lost > 3 && 10*lost > ended:
		return diagnosis.Trouble
	case older(s.holding, 5*time.Second) > 0:
		return diagnosis.Notice
	}
	return diagnosis.OK
}

func TestARealGateIsNeverCalmWhileItsCallersSuffer(t *testing.T) {
	levels := map[diagnosis.Level]int{}
	for seed := range uint64(*seeds) {
		r := rand.New(rand.NewPCG(seed, 1))
		cfg := poolgate.Config{MaxConns: pick(r, 2, 8, 20), Mode: pick(r, poolgate.Enforce, poolgate.Enforce, poolgate.Observe)}
		withService(t, cfg, func(s *service) {
			names := []string{"pay", "browse", "search"}
			for _, name := range names {
				s.offer(name, pick(r, 43*ms, 170*ms), pick(r, 2*ms, 9*ms), pick(r, 300*ms, 3*time.Second, time.Hour))
			}
			if d := s.after(3 * time.Second); d.Level != diagnosis.OK {
				t.Fatalf("seed %d: a light load gives %+v", seed, d)
			}
			for range 2 {
				name := pick(r, names...)
				switch r.IntN(5) {
				case 0:
					Must(t, s.Update(func(c *poolgate.Config) { c.Operations = map[string]poolgate.OperationConfig{name: {MaxConns: 1}} }))
				case 1:
					s.engine.SetShare(1)
				case 2:
					s.group.SetLimit(1)
				case 3:
					s.takes("rare", time.Hour)
					s.calls.Go(func() { s.call("rare", time.Hour) })
				}
				s.takes(name, pick(r, 5*ms, 200*ms, 900*ms, time.Hour))
				for range 14 {
					d, want := s.after(501*ms), s.suffering()
					if levels[want]++; below(d.Level, want) {
						t.Fatalf("seed %d: want at least %s, got %+v", seed, want, d)
					}
				}
			}
		})
	}
	if len(levels) < 3 {
		t.Errorf("the seeds call only for %v", levels)
	}
}
