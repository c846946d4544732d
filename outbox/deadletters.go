package outbox

import (
	"context"
	"time"

	"github.com/poolgate/poolgate/internal/write/txn"
)

// DeadLetters returns up to limit dead letters whose Seq is above after, in
// order. Start with zero, and go on from the last Seq. The limit is at most 10,000.
func (o *Outbox[T]) DeadLetters(ctx context.Context, after int64, limit int) (letters []Delivery, err error) {
	if err := txn.InRange("outbox: limit", limit, 10_000); err != nil {
		return nil, err
	}
	err = o.inTx(ctx, func(ctx context.Context, s store) error {
		return s.query(ctx, func(r txn.Row) error {
			m, err := scanStored(r)
			letters = append(letters, m.Delivery)
			return err
		}, s.sql.deadLetters, nil, after, int64(limit))
	})
	if err != nil {
		return nil, err
	}
	return letters, nil
}

// Requeue gives dead letters a new set of attempts, in their old place in the
// order. It returns how many of seqs were dead letters, and ignores the rest.
func (o *Outbox[T]) Requeue(ctx context.Context, seqs ...int64) (int, error) {
	return o.withDead(ctx, seqs, func(ctx context.Context, s store, dead []int64) error {
		return s.update(ctx, s.sql.requeue, dead)
	})
}

// Discard deletes dead letters, and lets the messages behind them go. It
// returns how many of seqs were dead letters, and ignores the rest.
func (o *Outbox[T]) Discard(ctx context.Context, seqs ...int64) (int, error) {
	return o.withDead(ctx, seqs, func(ctx context.Context, s store, dead []int64) error {
		return s.advance(ctx, dead, dead)
	})
}

func (o *Outbox[T]) withDead(ctx context.Context, seqs []int64, change func(context.Context, store, []int64) error) (int, error) {
	var dead []int64
	err := o.inTx(ctx, func(ctx context.Context, s store) (err error) {
		if dead, err = s.list(ctx, s.sql.lockDead, seqs); err != nil {
			return err
		}
		o.db.AfterCommit(ctx, &o.wake)
		return change(ctx, s, dead)
	})
	if err != nil {
		return 0, err
	}
	return len(dead), nil
}

// Backlog describes what is in an outbox.
type Backlog struct {
	// Pending counts the messages still to be delivered, and Dead the dead letters.
	Pending, Dead int
	// Oldest is the age of the oldest pending message.
	Oldest time.Duration
}

// Backlog counts the table's rows, which takes time in proportion to them.
func (o *Outbox[T]) Backlog(ctx context.Context) (b Backlog, err error) {
	var micros int64
	err = o.inTx(ctx, func(ctx context.Context, s store) error {
		return s.Query(ctx, txn.ScanInto(&b.Pending, &b.Dead, &micros), s.sql.stats)
	})
	b.Oldest = time.Duration(micros) * time.Microsecond
	return b, err
}
