// Package watch observes the outgoing TCP connections of unmodified processes
// with eBPF, and can refuse new ones for a time. It works on Linux only.
package watch

//go:generate sh bpf/build.sh

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"time"
)

// Config says what to watch. The kernel applies both filters.
type Config struct {
	// To lists the destinations; one with no address stands for its port on
	// any host. Empty means all.
	To []netip.AddrPort
	// Cgroup is a cgroup v2 directory, or its path below the mount, and
	// includes its descendants. Empty means all.
	Cgroup string
	// Short is the lifetime below which a connection is short-lived.
	Short time.Duration
	// ByName adds up the processes that have the same name.
	ByName bool
	// Fuse, if set, needs To and Cgroup.
	Fuse *Fuse
}

// Fuse limits new connects, over all of a Config's destinations together.
type Fuse struct {
	// MaxOpen, if set, refuses a connect while so many are open or connecting.
	MaxOpen *int
	// MaxRate, if set, is in connects a second. A second's worth may come at once.
	MaxRate *float64
	// For is the time after which the kernel stops refusing.
	For time.Duration
}

const (
	longestFuse = 24 * time.Hour
	lowestRate  = 0.001
	highestRate = 1e6
)

// validate names the command's flags, since the command is the only caller.
func (c Config) validate() error {
	f := c.Fuse
	if f == nil {
		return nil
	}
	var errs []error
	if c.Cgroup == "" {
		errs = append(errs, errors.New("a fuse needs --cgroup: whose connects it may refuse"))
	}
	if len(c.To) == 0 {
		errs = append(errs, errors.New("a fuse needs --to or --dsn: the destination that it protects"))
	}
	if f.For <= 0 || f.For > longestFuse {
		errs = append(errs, errors.New("a fuse needs --for: when it expires, within 24h"))
	}
	if f.MaxOpen != nil && *f.MaxOpen < 0 {
		errs = append(errs, fmt.Errorf("--max-open is %d; want 0 or more", *f.MaxOpen))
	}
	if r := f.MaxRate; r != nil && (math.IsNaN(*r) || *r < lowestRate || *r > highestRate) {
		errs = append(errs, fmt.Errorf("--max-rate is %v; want %v to %.0f (--max-open 0 refuses every connect)", *r, lowestRate, highestRate))
	}
	return errors.Join(errs...)
}

// Watcher is a set of programs in the kernel. It starts no goroutine, and is
// for one goroutine at a time.
type Watcher struct {
	probe *probe
	tally *tally
}

// Start attaches the programs; a fuse is in force when it returns. They are
// detached by Close, or by the kernel when the process dies.
func Start(c Config) (*Watcher, error) {
	if err := c.validate(); err != nil {
		return nil, err
	}
	began := time.Now()
	p, err := attach(c)
	if err != nil {
		return nil, err
	}
	// The first sample adopts the connections that are already open, and arms the fuse.
	first, err := p.sample()
	if err != nil {
		return nil, errors.Join(err, p.close())
	}
	return &Watcher{probe: p, tally: newTally(c, began, first)}, nil
}

// drainEvery lets the kernel's buffer of 130,000 events take two million a second.
const drainEvery = 50 * time.Millisecond

// Next waits until ctx ends, and reports on the time since the last report.
func (w *Watcher) Next(ctx context.Context) (Report, error) {
	tick := time.NewTicker(drainEvery)
	defer tick.Stop()
	for ended := false; !ended; {
		select {
		case <-tick.C:
		case <-ctx.Done():
			ended = true
		}
		if err := w.probe.drain(w.tally.add); err != nil {
			return Report{}, fmt.Errorf("reading events: %w", err)
		}
	}
	now := time.Now()
	s, err := w.probe.sample()
	if err != nil {
		return Report{}, err
	}
	return w.tally.report(now, s), nil
}

// Close detaches the programs, and with them the fuse.
func (w *Watcher) Close() error { return w.probe.close() }
