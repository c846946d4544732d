package outbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"strings"
	"time"

	"github.com/poolgate/poolgate/internal/write/txn"
)

// ErrUndeliverable makes a message a dead letter with no further attempt, when a
// delivery function returns or wraps it.
var ErrUndeliverable = errors.New("outbox: undeliverable")

// Delivery is a stored message.
type Delivery struct {
	Message
	// Seq identifies the row, and rises with each message of a key. For dropping
	// duplicates prefer ID, since a failover can reuse a Seq.
	Seq int64
	// Created is when it was added, by the server's clock.
	Created time.Time
	// Attempt counts from 1. Even a first attempt may be a duplicate.
	Attempt int
	// LastError is the start of the latest failed attempt's error.
	LastError string
}

const maxErrorText = 1024

// deliverer passes runs to the user's function. It never touches the database.
type deliverer struct {
	cfg     Config
	deliver func(context.Context, Delivery) error
}

// deliverRun delivers the messages of r in order, until one fails.
func (c deliverer) deliverRun(ctx context.Context, r *run) {
	for i, m := range r.messages {
		// Each delivery must end, and be recorded, before the claim lapses. A head
		// whose claim was slow to commit makes do with the time that is left.
		timeout := min(c.cfg.Timeout, time.Until(r.lapses)-c.cfg.Timeout/2)
		if ctx.Err() != nil || timeout <= 0 || i > 0 && timeout < c.cfg.Timeout {
			return
		}
		err := m.damage
		if m.Attempt > c.cfg.MaxAttempts {
			m.Attempt--
			err = errors.New("no relay lived to record its last attempt")
		}
		if err == nil {
			err = c.try(ctx, m.Delivery, timeout)
		}
		if err != nil {
			if ctx.Err() == nil { // stopping the relay is no fault of the message
				r.failure = c.failed(ctx, m.Delivery, err)
			}
			return
		}
		r.delivered++
	}
}

func (c deliverer) try(ctx context.Context, d Delivery, timeout time.Duration) (err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
		}
	}()
	return c.deliver(ctx, d)
}

func (c deliverer) failed(ctx context.Context, d Delivery, err error) *failure {
	text := err.Error()
	f := &failure{
		attempts: d.Attempt,
		// PostgreSQL would reject anything but text, and the relay would be stuck.
		text:  strings.ToValidUTF8(strings.ReplaceAll(text[:min(len(text), maxErrorText)], "\x00", "?"), "?"),
		dead:  d.Attempt >= c.cfg.MaxAttempts || errors.Is(err, ErrUndeliverable),
		delay: txn.Backoff(d.Attempt, c.cfg.BaseDelay, c.cfg.MaxDelay),
	}
	level, message := slog.LevelWarn, "poolgate: an outbox delivery failed"
	if f.dead {
		level, message = slog.LevelError, "poolgate: an outbox message is now a dead letter"
	}
	c.cfg.Logger.Log(ctx, level, message, "seq", d.Seq, "attempt", d.Attempt, "error", err)
	return f
}
