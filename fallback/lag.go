package fallback

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/write/txn"
)

const (
	probeLimit = 5 * time.Second
	maxSamples = 1024
)

var (
	errUnmeasured = errors.New("fallback: the lag is not measured yet")
	errDiverged   = errors.New("fallback: the replica has changes that the primary lacks, as after a failover that lost some")
	errFarBehind  = errors.New("fallback: the replica is behind every position seen on the primary, or follows another server")
)

// meter measures lag without trusting any server's clock or own estimate. It
// notes where the primary's log stood at each probe, and a replica that has
// reached a noted position is complete as of that probe. So a replica of an idle
// primary shows no lag, and one whose link has silently stalled does.
type meter struct {
	every    time.Duration
	logger   *slog.Logger
	primary  endpoint
	replicas []*standby

	mu         sync.Mutex
	samples    []sample // oldest first
	primaryErr error
}

type sample struct {
	at       time.Time
	position dialect.Position
}

// lag is the part of a replica that the meter writes.
type lag struct{ latest atomic.Pointer[measurement] }

type measurement struct {
	asOf time.Time
	err  error
}

// endpoint is a server as one probing goroutine sees it.
type endpoint struct {
	name    string
	query   dialect.QueryRow
	flavor  *dialect.Flavor
	failing bool
}

// standby is a replica as the meter sees it.
type standby struct {
	endpoint
	*lag
	// sampled is signalled after each probe of the primary.
	sampled chan struct{}

	previous *sample // its own last position, and a time after it was read
	diverged bool
	// matched is its own position when Position.Meets last held with the primary's, and the time of that probe.
	matched *sample
}

func (m *meter) add(e endpoint, l *lag) {
	m.replicas = append(m.replicas, &standby{endpoint: e, lag: l, sampled: make(chan struct{}, 1)})
}

// start gives each server a goroutine, so that a silent one delays no other.
func (m *meter) start(ctx context.Context, wg *sync.WaitGroup) {
	if len(m.replicas) == 0 {
		return
	}
	// The replicas matter most when the primary is full, so the probe must get in.
	ctx = poolgate.WithOperation(poolgate.WithClass(ctx, poolgate.Critical), "fallback.lag")
	wg.Go(func() {
		for ctx.Err() == nil {
			m.samplePrimary(ctx)
			_ = txn.Sleep(ctx, m.every) // the loop checks ctx
		}
	})
	for _, r := range m.replicas {
		wg.Go(func() {
			for {
				select {
				case <-r.sampled:
					m.measure(ctx, r)
				case <-ctx.Done():
					return
				}
			}
		})
	}
}

func (m *meter) samplePrimary(ctx context.Context) {
	at := time.Now() // before the query: what was committed by now is in its answer
	position, err := m.probe(ctx, &m.primary, (*dialect.Flavor).PrimaryPosition)
	m.record(sample{at, position}, err)
	for _, r := range m.replicas {
		select {
		case r.sampled <- struct{}{}:
		default:
		}
	}
}

func (m *meter) record(s sample, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.primaryErr = err; err != nil {
		return
	}
	if n := len(m.samples); n > 0 && !s.position.Covers(m.samples[n-1].position) {
		// The log went backwards, as after a failover, so the old positions mean nothing.
		m.samples = nil
	}
	if len(m.samples) == maxSamples {
		// Thinning the older half keeps the whole past, ever more coarsely. That can
		// only overstate a lag.
		i := -1
		m.samples = slices.DeleteFunc(m.samples, func(sample) bool { i++; return i < maxSamples/2 && i%2 == 1 })
	}
	m.samples = append(m.samples, s)
}

func (m *meter) measure(ctx context.Context, r *standby) {
	position, err := m.probe(ctx, &r.endpoint, (*dialect.Flavor).ReplicaPosition)
	switch {
	case err == nil:
		r.latest.Store(m.locate(r, position))
	case ctx.Err() != nil, busy(err):
		// The last measurement still holds, and ages.
	default:
		r.latest.Store(&measurement{err: err})
	}
}

// busy reports whether err is a refusal by a gate whose database is up.
func busy(err error) bool {
	refusal, ok := errors.AsType[*poolgate.Refusal](err)
	return ok && refusal.Reason != poolgate.ReasonUnavailable && refusal.Reason != poolgate.ReasonConnecting && refusal.Reason != poolgate.ReasonClosed
}

// locate finds the latest probe of the primary that a replica has caught up with.
func (m *meter) locate(r *standby, position dialect.Position) *measurement {
	m.mu.Lock()
	defer m.mu.Unlock()
	previous := r.previous
	r.previous = &sample{time.Now(), position}
	if len(m.samples) == 0 {
		return &measurement{err: m.primaryErr}
	}
	newest := m.samples[len(m.samples)-1]

	// A replica is often ahead of a probe that came before its own. It is ahead of
	// one that came after only if the primary has lost changes. The primary may then
	// reuse their numbers, so the replica stays out of use until it moves.
	switch {
	case previous == nil && position.Exceeds(newest.position):
		return &measurement{err: errUnmeasured}
	case previous != nil && newest.at.After(previous.at):
		ahead := previous.position.Exceeds(newest.position) && position.Exceeds(newest.position)
		stuck := position.Covers(previous.position) && previous.position.Covers(position)
		r.diverged = ahead || r.diverged && stuck
	}
	if r.diverged {
		return &measurement{err: errDiverged}
	}

	for _, s := range slices.Backward(m.samples) {
		if position.Covers(s.position) {
			return &measurement{asOf: s.at}
		}
	}
	if position.Meets(newest.position) {
		r.matched = &sample{newest.at, position}
	}
	if r.matched != nil && !r.matched.at.Before(m.samples[0].at) && position.Covers(r.matched.position) {
		return &measurement{asOf: r.matched.at}
	}
	return &measurement{err: cmp.Or(m.primaryErr, errFarBehind)}
}

// probe reads a server's position, and logs when that starts to fail.
func (m *meter) probe(ctx context.Context, e *endpoint, read func(*dialect.Flavor, context.Context, dialect.QueryRow) (dialect.Position, error)) (position dialect.Position, err error) {
	bounded, cancel := context.WithTimeout(ctx, probeLimit)
	defer cancel()
	if e.flavor == nil {
		e.flavor, err = dialect.DetectFlavor(bounded, e.query)
	}
	if err == nil {
		position, err = read(e.flavor, bounded, e.query)
	}
	if err != nil {
		err = fmt.Errorf("fallback: reading the position of %s: %w", e.name, err)
		if !e.failing && ctx.Err() == nil {
			m.logger.WarnContext(ctx, "poolgate: cannot measure replica lag", "error", err)
		}
	}
	e.failing = err != nil
	return position, err
}
