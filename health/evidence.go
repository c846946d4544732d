package health

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/diagnosis"
	"github.com/poolgate/poolgate/internal/gate"
)

const (
	probeOperation = "health probe"
	// probeGrace is how long a probe gets to return once its context has ended.
	probeGrace = 200 * time.Millisecond
	// Totals do not say when things happened, so a change since a reading older
	// than this says nothing about the present.
	staleReading = time.Minute
)

// traffic is what the gate's stats have shown.
type traffic struct {
	finished     int64
	read, worked time.Time // when finished was last read, and last seen to grow
	busy         string    // the reason, if any
}

// finishedOf counts the leases that were neither cut short nor lost their connection.
func finishedOf(s poolgate.Stats) int64 {
	finished := -int64(s.Conns.ClosedBroken)
	for _, op := range s.Operations {
		if op.Name != probeOperation {
			finished += int64(op.Hold.Count - op.Abandoned)
		}
	}
	return finished
}

func (c *Checker) diagnose() (diagnosis.Diagnosis, *gate.Vitals) {
	v := (*gate.Gate)(c.gate).Vitals()
	// The probe is no part of the service's work.
	v.Operations = slices.DeleteFunc(v.Operations, func(op gate.OperationVitals) bool { return op.Name == probeOperation })
	return diagnosis.Of(v), v
}

// observeLocked learns from stats, and starts a probe if they do not show whether
// the database works.
func (c *Checker) observeLocked(stats poolgate.Stats) {
	now, t, finished := time.Now(), &c.traffic, finishedOf(stats)
	worked := now.Sub(t.read) < staleReading && finished > t.finished
	d, v := c.diagnose()
	t.finished, t.read, t.busy = finished, now, d.Busy

	switch {
	case d.CutOff:
		c.concludeLocked(Report{Status: Down, Reason: "no connection can be opened", Detail: v.Conns.LastDialError.Error()})
	case worked:
		t.worked = now
		c.concludeLocked(Report{})
	case c.cfg.Probe == nil:
		// With no probe to ask, a database that can be reached is taken to work.
		c.concludeLocked(Report{})
	}

	// Behind a queue a probe would only add to it.
	unsure := d.CutOff || !d.Full && now.Sub(t.worked) >= c.cfg.ProbeEvery
	if unsure && c.cfg.Probe != nil && c.probing == nil && now.Sub(c.probed) >= c.cfg.ProbeEvery {
		c.probing = make(chan struct{})
		go c.probe()
	}
}

func (c *Checker) concludeLocked(fault Report) {
	if fault.Status != c.fault.Status {
		c.since = time.Now()
	}
	c.fault = fault
}

// probe has a context of its own, since every asker shares its result.
func (c *Checker) probe() {
	ctx := poolgate.WithOperation(poolgate.WithClass(context.Background(), poolgate.Monitor), probeOperation)
	ctx, cancel := context.WithTimeout(ctx, c.cfg.ProbeTimeout)
	defer cancel()
	// A probe that ignores its context counts as failed, but no other starts until it returns.
	overdue := time.AfterFunc(c.cfg.ProbeTimeout+probeGrace/2, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.probing != nil {
			c.concludeLocked(Report{Status: Down, Reason: "the probe has not returned"})
		}
	})
	dialErrors := c.gate.Stats().Conns.DialErrors
	err := c.callProbe(ctx)
	overdue.Stop()

	c.mu.Lock()
	defer c.mu.Unlock()
	refusal, refused := errors.AsType[*poolgate.Refusal](err)
	d, v := c.diagnose()
	turnedAway := refused && refusal.Reason != poolgate.ReasonConnecting || v.Conns.DialErrors > dialErrors && ctx.Err() == nil
	switch {
	case err == nil:
		c.concludeLocked(Report{})
	case turnedAway && !d.CutOff:
		// A refusal by the gate says nothing about the database, and nor does a failed
		// dial while other connections are open.
	default:
		c.concludeLocked(Report{Status: Down, Reason: "the probe failed", Detail: err.Error()})
	}
	close(c.probing)
	c.probed, c.probing = time.Now(), nil
}

// callProbe keeps a panic from ending the process, as the server would have if
// the probe ran in the handler of the check.
func (c *Checker) callProbe(ctx context.Context) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
		}
	}()
	return c.cfg.Probe(ctx)
}
