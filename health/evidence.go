package health

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/poolgate/poolgate"
)

const (
	probeOperation = "health probe"
	// probeGrace is how long a probe gets to return once its context has ended.
	probeGrace = 200 * time.Millisecond
	// Totals do not say when things happened, so a change since a reading older
	// than this says nothing about the present.
	staleReading = time.Minute
	// A refusal keeps the status busy for this long, however often it is asked for.
	busyLingers = time.Second
)

// traffic is what the gate's stats have shown.
type traffic struct {
	totals
	read            time.Time
	worked, refused time.Time // when each total was last seen to grow
	busy            string    // the reason, if any
}

type totals struct {
	// finished counts leases that were neither cut short nor lost their connection.
	finished int64
	// turnedAway counts the calls that load refused or cut short.
	turnedAway uint64
}

func totalsOf(s poolgate.Stats) totals {
	t := totals{finished: -int64(s.Conns.ClosedBroken)}
	for _, op := range s.Operations {
		if op.Name == probeOperation {
			continue
		}
		t.finished += int64(op.Hold.Count - op.Abandoned)
		t.turnedAway += op.Expired
		for reason, n := range op.Refused {
			if isLoad(reason) {
				t.turnedAway += n
			}
		}
	}
	return t
}

func isLoad(r poolgate.Reason) bool {
	switch r {
	case poolgate.ReasonQueueFull, poolgate.ReasonMaxWait, poolgate.ReasonStalled, poolgate.ReasonDeadline,
		poolgate.ReasonShedding, poolgate.ReasonExpired, poolgate.ReasonInFlight:
		return true
	}
	return false
}

// waiting counts the callers that wait for a connection, not for an operator.
func waiting(s poolgate.Stats) int {
	n := 0
	for _, op := range s.Operations {
		if op.Name != probeOperation && !s.Classes[op.Class].Paused {
			n += op.Waiting
		}
	}
	return n
}

// unreachable reports whether dials fail and no connection is left. A server that
// only turns away further connections is reachable.
func unreachable(c poolgate.ConnStats) bool {
	return c.LastDialError != "" && c.Open <= c.Connecting+c.Stopping
}

// observeLocked learns from stats, and starts a probe if they do not show whether
// the database works.
func (c *Checker) observeLocked(stats poolgate.Stats) {
	now, t, latest := time.Now(), &c.traffic, totalsOf(stats)
	recent := now.Sub(t.read) < staleReading
	worked := recent && latest.finished > t.finished
	if recent && latest.turnedAway > t.turnedAway {
		t.refused = now
	}
	t.totals, t.read = latest, now

	queued, cutOff := waiting(stats) > 0, unreachable(stats.Conns)
	switch {
	case cutOff:
		c.concludeLocked(Report{Status: Down, Reason: "no connection can be opened", Detail: stats.Conns.LastDialError})
	case worked:
		t.worked = now
		c.concludeLocked(Report{})
	case c.cfg.Probe == nil:
		// With no probe to ask, a database that can be reached is taken to work.
		c.concludeLocked(Report{})
	}
	switch {
	case stats.Conns.Breaker != poolgate.BreakerClosed:
		t.busy = "the circuit breaker is " + string(stats.Conns.Breaker)
	case queued:
		t.busy = "callers are waiting for connections"
	case now.Sub(t.refused) < busyLingers:
		t.busy = "calls are being refused"
	case stats.Running >= stats.Limit:
		t.busy = "every connection is in use"
	default:
		t.busy = ""
	}

	// Behind a queue a probe would only add to it.
	unsure := cutOff || !queued && stats.Running < stats.Limit && now.Sub(t.worked) >= c.cfg.ProbeEvery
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
	conns := c.gate.Stats().Conns
	turnedAway := refused && refusal.Reason != poolgate.ReasonConnecting || conns.DialErrors > dialErrors && ctx.Err() == nil
	switch {
	case err == nil:
		c.concludeLocked(Report{})
	case turnedAway && !unreachable(conns):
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
