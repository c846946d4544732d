// Package health answers liveness, readiness and dependency checks for a
// service whose database is behind a gate, without adding to its load. A full
// pool is busy, not down, and by default neither takes an instance out of
// service: every instance shares the database, so all would go at once.
package health

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
)

// Config configures a [Checker]. The zero value is ready to use.
type Config struct {
	// Probe tests the database through the gate, as pool.DB().PingContext does.
	// It runs in the Monitor class, and only when real traffic says nothing.
	// Without it, an idle service reports what it last knew.
	Probe func(context.Context) error
	// ProbeEvery is how long a probe's result is kept. Zero means 5 seconds.
	ProbeEvery time.Duration
	// ProbeTimeout limits one probe. Zero means 2 seconds.
	ProbeTimeout time.Duration

	// UnreadyAfter makes the instance unready once the database has been down
	// for this long. Zero means never. It needs a Probe, since an instance that
	// gets no traffic has no other way to see the database return.
	UnreadyAfter time.Duration
	// ReadyAfter is how long the database must then stay up before the instance
	// is ready again. Zero means 5 seconds.
	ReadyAfter time.Duration
}

// Status is the state of the database as this instance sees it.
type Status string

// The statuses.
const (
	Up   Status = "up"
	Busy Status = "busy" // calls wait, are stuck or fail, but the database can be reached
	Down Status = "down"
)

// Report is the outcome of a check.
type Report struct {
	Status Status `json:"status"`
	// Reason says why the status is not Up. It names no host or query.
	Reason string `json:"reason,omitempty"`
	// Detail is the text of the dial's or the probe's error. The handlers leave it out.
	Detail string `json:"-"`
}

// Checker is safe for concurrent use. It works only when it is asked, and
// needs no closing.
type Checker struct {
	gate     *poolgate.Gate
	cfg      Config
	draining atomic.Bool

	mu      sync.Mutex
	traffic traffic
	fault   Report        // the zero value while the database is taken to work
	since   time.Time     // when it was last seen to fail or to return
	unready bool          // for a lasting fault
	probed  time.Time     // when the last probe ended
	probing chan struct{} // closed when the running probe ends
}

// New returns a checker of the database behind gate.
func New(gate *poolgate.Gate, cfg Config) (*Checker, error) {
	if gate == nil {
		return nil, errors.New("health: the gate is nil; pass pool.Gate()")
	}
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	cfg.ProbeEvery = cmp.Or(cfg.ProbeEvery, 5*time.Second)
	cfg.ProbeTimeout = cmp.Or(cfg.ProbeTimeout, 2*time.Second)
	cfg.ReadyAfter = cmp.Or(cfg.ReadyAfter, 5*time.Second)
	c := &Checker{gate: gate, cfg: cfg}
	c.traffic.finished, c.traffic.read = finishedOf(gate.Stats()), time.Now()
	return c, nil
}

func (cfg Config) validate() error {
	var errs []error
	check := func(field string, d time.Duration) {
		if d < 0 {
			errs = append(errs, fmt.Errorf("health: Config.%s is %v; want zero or more", field, d))
		}
	}
	check("ProbeEvery", cfg.ProbeEvery)
	check("ProbeTimeout", cfg.ProbeTimeout)
	check("UnreadyAfter", cfg.UnreadyAfter)
	check("ReadyAfter", cfg.ReadyAfter)
	if cfg.UnreadyAfter > 0 && cfg.Probe == nil {
		errs = append(errs, errors.New("health: Config.UnreadyAfter is set without Config.Probe; an unready instance could never see the database return"))
	}
	return errors.Join(errs...)
}

// Drain makes the instance unready for good while it goes on serving, so that
// a load balancer can stop sending work before the gate starts refusing it.
func (c *Checker) Drain() { c.draining.Store(true) }

// Ready returns nil if the instance should get traffic, or else why not. It
// never waits for the database.
func (c *Checker) Ready() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	stats := c.gate.Stats()
	if stats.Draining || c.draining.Load() {
		return errors.New("draining")
	}
	if c.cfg.UnreadyAfter == 0 {
		return nil
	}
	c.observeLocked(stats)
	switch lasted := time.Since(c.since); {
	case c.fault.Status == Down && lasted >= c.cfg.UnreadyAfter:
		c.unready = true
	case c.fault.Status != Down && lasted >= c.cfg.ReadyAfter:
		c.unready = false
	}
	if c.unready {
		return errors.New("the database has been down")
	}
	return nil
}

// Check reports on the database. If a probe is under way it waits for that,
// until ctx ends or for ProbeTimeout at most, and then says what is known.
func (c *Checker) Check(ctx context.Context) Report {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.observeLocked(c.gate.Stats())
	if done := c.probing; done != nil {
		c.mu.Unlock()
		select {
		case <-done:
		case <-ctx.Done():
		case <-time.After(c.cfg.ProbeTimeout + probeGrace):
		}
		c.mu.Lock()
	}
	switch {
	case c.fault.Status == Down:
		return c.fault
	case c.traffic.busy != "":
		return Report{Status: Busy, Reason: c.traffic.busy}
	}
	return Report{Status: Up}
}

// Liveness returns a handler that always answers 200. A restart would not
// fix the database, so it looks at neither the database nor the gate.
func (c *Checker) Liveness() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { reply(w, Report{Status: Up}) })
}

// Readiness returns a handler that answers 200, or 503 when [Checker.Ready] fails.
func (c *Checker) Readiness() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if err := c.Ready(); err != nil {
			reply(w, Report{Status: Down, Reason: err.Error()})
			return
		}
		reply(w, Report{Status: Up})
	})
}

// Dependency returns a handler for [Checker.Check], for dashboards and alerts.
// It answers 200 for up and busy, and 503 for down.
func (c *Checker) Dependency() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { reply(w, c.Check(r.Context())) })
}

func reply(w http.ResponseWriter, r Report) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	if r.Status == Down {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(r) // it fails only if the client has left
}
