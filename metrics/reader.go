package metrics

import (
	"cmp"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/diagnosis"
	"github.com/poolgate/poolgate/internal/gate"
)

// Reader turns a gate's stats into samples. It is safe for concurrent use.
type Reader struct {
	gate    *poolgate.Gate
	manager *config.Manager

	// mu keeps snapshots in order, so that no counter steps back.
	mu         sync.Mutex
	operations operations
}

// Config adjusts a [Reader]. The zero value is ready to use.
type Config struct {
	// Manager adds the phase, the overrides and the config's version.
	Manager *config.Manager
	// MaxOperations is how many operations get series of their own; the rest are
	// "other". Zero means 50, and a negative number none.
	MaxOperations int
}

// NewReader returns a reader for gate. Keep it: it remembers which operations have
// series of their own.
func NewReader(gate *poolgate.Gate, cfg Config) *Reader {
	if cfg.Manager != nil {
		cfg.Manager = cfg.Manager.For(gate)
	}
	return &Reader{gate: gate, manager: cfg.Manager, operations: operations{most: cmp.Or(cfg.MaxOperations, 50), named: map[string]*counts{}}}
}

// Sample is one series. Labels holds a value for each name in Family.Labels.
type Sample struct {
	*Family
	Labels []string
	// Value is that of a gauge or a counter, and Times that of a histogram.
	Value float64
	Times *poolgate.Distribution
}

// Reading is the samples of one moment, and the snapshot that they came from.
type Reading struct {
	Samples []Sample
	Stats   poolgate.Stats
}

func (r *Reading) add(f *Family, value float64, labels ...string) {
	r.Samples = append(r.Samples, Sample{Family: f, Labels: labels, Value: value})
}

func (r *Reading) flag(f *Family, on bool, labels ...string) {
	value := 0.0
	if on {
		value = 1
	}
	r.add(f, value, labels...)
}

func oneOf[T ~string](r *Reading, f *Family, now T, all ...T) {
	for _, state := range all {
		r.flag(f, state == now, label(string(state)))
	}
}

// label makes a name fit for export. One cut to length may end in half a character.
func label(name string) string { return strings.ToValidUTF8(name, "\uFFFD") }

// Read returns the gate's present samples. It uses no connection.
func (rd *Reader) Read() *Reading {
	rd.mu.Lock()
	r := &Reading{Stats: rd.gate.Stats(), Samples: make([]Sample, 0, 256)}
	rd.operations.read(r)
	rd.mu.Unlock()

	r.readGate(rd.gate.Holders())
	r.readDiagnosis((*gate.Gate)(rd.gate).Vitals())
	for name, class := range r.Stats.Classes {
		r.readClass(label(string(name)), &class)
	}
	if rd.manager != nil {
		r.readManager(rd.manager.Status())
	}
	return r
}

func (r *Reading) readGate(holders []poolgate.Holder) {
	s, c := &r.Stats, r.Stats.Conns
	r.add(maxConns, float64(s.MaxConns))
	r.add(limit, float64(s.Limit))
	r.add(demand, s.Demand)
	r.add(recommended, float64(s.RecommendedConns))
	r.flag(draining, s.Draining)
	oneOf(r, mode, s.Mode, poolgate.Enforce, poolgate.Observe, poolgate.Off)
	oneOf(r, breakerState, c.Breaker, poolgate.BreakerClosed, poolgate.BreakerHalfOpen, poolgate.BreakerOpen)
	for state, n := range map[string]int{
		"in_use": max(c.Open-c.Idle-c.Connecting-c.Stopping, 0), "idle": c.Idle, "connecting": c.Connecting, "stopping": c.Stopping,
		"control": c.Control, "hijacked": c.Hijacked, "written_off": c.WrittenOff,
	} {
		r.add(connections, float64(n), state)
	}
	r.add(dials, float64(c.Dials))
	r.add(dialErrors, float64(c.DialErrors))
	r.add(closed, float64(c.ClosedIdle), "idle")
	r.add(closed, float64(c.ClosedLifetime), "lifetime")
	r.add(closed, float64(c.ClosedBroken), "broken")
	var leaked float64
	var oldest time.Duration
	for _, h := range holders {
		if oldest = max(oldest, h.Age); h.Leaked {
			leaked++
		}
	}
	r.add(leaks, leaked)
	r.add(unmatched, float64(len(s.Unmatched)))
	r.add(oldestLease, oldest.Seconds())
}

func (r *Reading) readDiagnosis(v *gate.Vitals) {
	d := diagnosis.Of(v)
	r.add(diagnosed, 1, string(d.Level), string(d.Kind), label(d.Operation))
	r.flag(trouble, d.Alarming())
	r.flag(storeLost, v.StoreError != nil)
}

// loadReasons are the refusals that overload causes. Their series are there from
// the start, at zero, because a rate misses what a series has counted when it appears.
var loadReasons = []poolgate.Reason{
	poolgate.ReasonQueueFull, poolgate.ReasonMaxWait, poolgate.ReasonStalled, poolgate.ReasonDeadline,
	poolgate.ReasonShedding, poolgate.ReasonDeadlock, poolgate.ReasonConnecting, poolgate.ReasonUnavailable,
}

func (r *Reading) readClass(name string, c *poolgate.ClassStats) {
	used := c.Admitted > 0 || c.Running+c.Waiting > 0 || refusals(&c.Usage) > 0
	if !used && !c.Paused && name != string(poolgate.Default) {
		return
	}
	r.add(running, float64(c.Running), name)
	r.add(waiting, float64(c.Waiting), name)
	r.flag(paused, c.Paused, name)
	r.flag(shedding, c.Shedding, name)
	r.add(admitted, float64(c.Admitted), name)
	r.add(abandoned, float64(c.Abandoned), name)
	r.add(rolledBack, float64(c.RolledBack), name)
	r.add(repeats, float64(c.Repeats), name)
	r.add(refusedWait, c.WaitedInVain.Seconds(), name)
	byReason := map[poolgate.Reason]uint64{poolgate.ReasonExpired: c.Expired}
	for _, reason := range loadReasons {
		byReason[reason] = 0
	}
	maps.Copy(byReason, c.Refused)
	for reason, n := range byReason {
		r.add(refused, float64(n), name, string(reason))
	}
	for reason, n := range c.WouldRefuse {
		r.add(wouldRefuse, float64(n), name, string(reason))
	}
	for f, times := range map[*Family]*poolgate.Distribution{waitTime: &c.Wait, holdTime: &c.Hold, sqlTime: &c.SQL} {
		r.Samples = append(r.Samples, Sample{Family: f, Labels: []string{name}, Times: times})
	}
}

func refusals(u *poolgate.Usage) uint64 {
	sum := u.Expired
	for _, n := range u.Refused {
		sum += n
	}
	return sum
}

func (r *Reading) readManager(s config.Status) {
	now, all := config.Normal, []string{config.Normal}
	if s.Phase != nil {
		now = s.Phase.Name
	}
	for _, p := range s.Phases {
		all = append(all, p.Name)
	}
	oneOf(r, phase, now, all...)
	r.add(phaseMessages, float64(s.Messages.Accepted), "accepted")
	r.add(phaseMessages, float64(s.Messages.Stale), "stale")
	r.add(phaseMessages, float64(s.Messages.Repeated), "repeated")
	r.add(phaseMessages, float64(s.Messages.Malformed), "malformed")
	kinds := map[config.Kind]float64{}
	for _, a := range s.Overrides {
		kinds[a.Kind]++
	}
	for kind, n := range kinds {
		r.add(overrides, n, string(kind))
	}
	version := s.Version.ID
	if s.Trial != nil {
		version = s.Trial.ID
	}
	r.add(configVersion, 1, version)
	r.flag(configRefused, s.FileError != "")
}

// Cumulative returns how many of the times were at most each of [Bounds].
func Cumulative(times *poolgate.Distribution) []uint64 {
	bounds := Bounds()
	counts := make([]uint64, len(bounds))
	for i, bound := range bounds {
		counts[i] = times.AtMost(time.Duration(bound * float64(time.Second)))
	}
	return counts
}

// Plain is a gate in the terms of a plain pool, so that alerts written for one
// go on working.
type Plain struct {
	// Max is the limit; or, while the gate turns work away although that is not
	// reached, the connections in use. A plain pool would be full then.
	Max, InUse int
	// Waits counts calls that queued or were refused, and Waited their time.
	Waits  uint64
	Waited time.Duration
	// GaveUp counts calls that got no connection.
	GaveUp uint64
}

// PlainOf restates s in the terms of a plain pool.
func PlainOf(s *poolgate.Stats) Plain {
	// A call that did not queue waited for no time at all, which is the first bucket.
	const noWait = 1024 * time.Nanosecond
	p := Plain{Max: s.Limit, InUse: s.Running, GaveUp: refusals(&s.Usage)}
	p.Waits = s.Wait.Count - s.Wait.AtMost(noWait) + p.GaveUp
	p.Waited = max(s.Wait.Sum+s.WaitedInVain, s.Wait.Sum) // the sum may overflow
	for _, c := range s.Classes {
		if !c.Paused && (c.Waiting > 0 || c.Shedding) && s.Running > 0 {
			p.Max = min(p.Max, s.Running)
		}
	}
	return p
}
