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
	"github.com/poolgate/poolgate/internal/dialect"
	"github.com/poolgate/poolgate/internal/txn"
)

const (
	probeLimit = 5 * time.Second
	maxSamples = 1024
)

var (
	errUnmeasured = errors.New("fallback: the lag is not measured yet")
	errDiverged   = errors.New("fallback: the standby has changes that the primary lacks, as after a failover that lost some")
	errFarBehind  = errors.New("fallback: the replica is behind every position seen on the primary, or follows another server")
)

// meter measures lag without trusting any server's clock or own estimate. It
// notes where the primary's log stood at each probe, and a replica that has
// reached a noted position is complete as of that probe. An idle primary thus
// shows no lag, and a replica with a silent link does.
type meter struct {
	every    time.Duration
	logger   *slog.Logger
	primary  endpoint
	replicas []*watched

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

type watched struct {
	endpoint
	*lag
	// sampled follows each probe of the primary.
	sampled chan struct{}

	previous sample // its own last position, and a time after it was read
	diverged bool
}

func (m *meter) watch(e endpoint, l *lag) {
	m.replicas = append(m.replicas, &watched{endpoint: e, lag: l, sampled: make(chan struct{}, 1)})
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
	for _, w := range m.replicas {
		wg.Go(func() {
			for {
				select {
				case <-w.sampled:
					m.measure(ctx, w)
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
	for _, w := range m.replicas {
		select {
		case w.sampled <- struct{}{}:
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
	if len(m.samples) == maxSamples {
		// Thinning the older half keeps the whole past, ever more coarsely. That can
		// only overstate a lag.
		i := -1
		m.samples = slices.DeleteFunc(m.samples, func(sample) bool { i++; return i < maxSamples/2 && i%2 == 1 })
	}
	m.samples = append(m.samples, s)
}

func (m *meter) measure(ctx context.Context, w *watched) {
	position, err := m.probe(ctx, &w.endpoint, (*dialect.Flavor).ReplicaPosition)
	if err == nil && w.flavor == dialect.PostgresSQL && m.diverged(w, position) {
		err = errDiverged
	}
	switch {
	case err == nil:
		w.latest.Store(m.locate(position))
	case ctx.Err() != nil, busy(err):
		// The last measurement still holds, and ages.
	default:
		w.latest.Store(&measurement{err: err})
	}
}

// diverged reports whether a standby was left on a timeline that a failover
// abandoned. WAL positions do not name their timeline, but only such a standby
// is ever ahead of the primary. It stays suspect until it replays again.
func (m *meter) diverged(w *watched, position dialect.Position) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	last := w.previous
	w.previous = sample{time.Now(), position}
	if n := len(m.samples); n > 0 && last.position != nil && m.samples[n-1].at.After(last.at) {
		ahead := last.position.Covers(m.samples[n-1].position) && !m.samples[n-1].position.Covers(last.position)
		stuck := position.Covers(last.position) && last.position.Covers(position)
		w.diverged = ahead || w.diverged && stuck
	}
	return w.diverged
}

// busy reports whether err is a refusal by a gate whose database is up.
func busy(err error) bool {
	refusal, ok := errors.AsType[*poolgate.Refusal](err)
	return ok && refusal.Reason != poolgate.ReasonUnavailable && refusal.Reason != poolgate.ReasonConnecting && refusal.Reason != poolgate.ReasonClosed
}

// locate finds the latest probe of the primary that position has caught up with.
func (m *meter) locate(position dialect.Position) *measurement {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range slices.Backward(m.samples) {
		if position.Covers(s.position) {
			return &measurement{asOf: s.at}
		}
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
