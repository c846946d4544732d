package outbox

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/write/txn"
)

const (
	// roundLimit ends a round whose connection has gone silent.
	roundLimit = 30 * time.Second
	// stopLimit is how long a stopping relay tries to record its last deliveries.
	stopLimit = 5 * time.Second
	// linger is how long a relay that was full waits for more deliveries to end.
	// A round costs about as much for one as for all.
	linger = time.Millisecond
	// The pause after a round that failed.
	minPause, maxPause = 50 * time.Millisecond, 5 * time.Second
)

// Relay delivers messages until ctx ends. Run as many relays as you like, in
// one process or many. Its statements run in the Batch class, as do any that
// deliver makes with its context, and it holds no connection during a delivery.
//
// deliver is called from several goroutines at once, and must return when its
// context ends. Nil deletes the message. An error or a panic has it tried again
// after a backoff, and [ErrUndeliverable] makes it a dead letter at once.
//
// Relay outlasts the database's failures. When ctx ends it cancels the
// deliveries under way, waits for them, records the results and returns nil. It
// returns an error if it cannot record them, or if the table does not exist.
func (o *Outbox[T]) Relay(ctx context.Context, deliver func(ctx context.Context, d Delivery) error) error {
	if deliver == nil {
		return errors.New("outbox: the delivery function is nil")
	}
	ctx, cancel := context.WithCancel(poolgate.WithClass(txn.Outside(ctx), poolgate.Batch))
	defer cancel()
	r := &relay[T]{
		box:       o,
		deliverer: deliverer{cfg: o.cfg, deliver: deliver},
		finished:  make(chan *run, o.cfg.Concurrency),
	}
	err := r.loop(ctx)
	cancel()
	for r.busy > 0 {
		r.collect(<-r.finished)
	}
	if err != nil {
		return err
	}
	return r.lastRound(ctx)
}

// relay is the state of one call to Relay. Only that goroutine touches it.
type relay[T any] struct {
	box       *Outbox[T]
	deliverer deliverer
	finished  chan *run

	busy      int
	unsettled []*run
	cursor    cursor
}

func (r *relay[T]) loop(ctx context.Context) error {
	cfg := r.box.cfg
	poll := time.NewTimer(cfg.PollEvery)
	defer poll.Stop()
	for failures := 0; ctx.Err() == nil; {
		for len(r.finished) > 0 {
			r.collect(<-r.finished)
		}
		err := r.round(ctx, cfg.Concurrency-r.busy)
		switch {
		case ctx.Err() != nil:
		case dialect.TableMissing(err):
			return err
		case err != nil:
			// Under overload the gate turns Batch away first, as it should. Logging
			// at 1, 2, 4, 8... failures in a row shows an outage without a flood.
			if failures++; failures&(failures-1) == 0 {
				cfg.Logger.WarnContext(ctx, "poolgate: the outbox relay cannot use the database", "failures", failures, "error", err)
			}
			_ = txn.Sleep(ctx, txn.Backoff(failures, minPause, maxPause)) // the loop checks ctx
		default:
			failures = 0
			if !r.cursor.foundWaiting || r.busy == cfg.Concurrency {
				r.idle(ctx, poll)
			}
		}
	}
	return nil
}

func (r *relay[T]) idle(ctx context.Context, poll *time.Timer) {
	if r.busy == r.box.cfg.Concurrency {
		r.makeRoom(ctx, poll) // new messages are left to another relay
		return
	}
	poll.Reset(r.box.cfg.PollEvery)
	select {
	case done := <-r.finished:
		r.collect(done)
	case <-r.box.added:
		r.cursor.rewind()
	case <-poll.C:
		r.cursor.rewind()
	case <-ctx.Done():
	}
}

// makeRoom waits for a delivery to end, and lingers for the rest.
func (r *relay[T]) makeRoom(ctx context.Context, timer *time.Timer) {
	timer.Stop()
	for r.busy > 0 {
		select {
		case done := <-r.finished:
			if r.busy == r.box.cfg.Concurrency {
				timer.Reset(linger)
			}
			r.collect(done)
		case <-timer.C:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (r *relay[T]) collect(done *run) {
	r.busy--
	r.unsettled = append(r.unsettled, done)
}

// round records finished runs and claims up to want new ones, in one
// transaction, and then starts them.
func (r *relay[T]) round(ctx context.Context, want int) error {
	if want == 0 && len(r.unsettled) == 0 {
		return nil
	}
	cfg := r.box.cfg
	bounded, cancel := context.WithTimeout(poolgate.WithOperation(ctx, "outbox.relay"), roundLimit)
	defer cancel()
	var claimed []*run
	err := r.box.inTx(bounded, func(ctx context.Context, s store) (err error) {
		if err := s.forceIndexes(ctx); err != nil {
			return err
		}
		if err := s.settle(ctx, r.unsettled, cfg.SkipDeadLetters); err != nil || want == 0 {
			return err
		}
		claimed, err = s.claim(ctx, &r.cursor, want, 2*cfg.Timeout)
		return err
	})
	if errors.Is(err, txn.ErrOutcomeUnknown) {
		// If the claims were made, the next round gives them back untried.
		r.unsettled = append(r.unsettled, claimed...)
	}
	if err != nil {
		return err
	}
	r.unsettled = nil
	for _, run := range claimed {
		r.busy++
		go func() {
			defer func() { r.finished <- run }() // also if deliver calls runtime.Goexit
			r.deliverer.deliverRun(ctx, run)
		}()
	}
	return nil
}

// lastRound records what is left after ctx has ended. The gate of a process that
// is stopping may be draining, and then lets only the Admin class in.
func (r *relay[T]) lastRound(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopLimit)
	defer cancel()
	var unknown error
	for n := 1; ; n++ {
		err := r.round(ctx, 0)
		if err == nil {
			return nil
		}
		if errors.Is(err, txn.ErrOutcomeUnknown) {
			unknown = err
		}
		if refusal, ok := errors.AsType[*poolgate.Refusal](err); ok && refusal.Reason == poolgate.ReasonDraining {
			ctx = poolgate.WithClass(ctx, poolgate.Admin)
		}
		if n == 3 || txn.Sleep(ctx, txn.Backoff(n, minPause, maxPause)) != nil {
			return cmp.Or(unknown, err) // a later refusal must not hide that a round may have committed
		}
	}
}
