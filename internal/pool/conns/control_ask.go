package conns

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"sync"
	"time"

	"github.com/poolgate/poolgate/internal/pool/activity"
	"github.com/poolgate/poolgate/internal/pool/peek"
)

const (
	// A question that is under way gets this long to finish once a kill wants the
	// connection. Cutting it off at once would cost the kill a dial, which takes longer.
	killPatience = 20 * time.Millisecond
	askPoll      = time.Millisecond
	// A question gets at most this long while anyone else waits for the connection.
	// A fleet's round has three times as long by default, and may have to dial.
	queuePatience = 500 * time.Millisecond
)

var errGaveWay = errors.New("the control connection was needed for more urgent work")

// rightOfWay puts kills before questions on the control connection.
type rightOfWay struct {
	mu    sync.Mutex
	kills int
	yield func() // of the question that is under way
}

// beginKill makes questions wait, or end, until end is called.
func (r *rightOfWay) beginKill() (end func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.kills++; r.yield != nil {
		time.AfterFunc(killPatience, r.yield)
		r.yield = nil
	}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.kills--
	}
}

// beginQuestion waits until there is no kill. The next one ends the context.
func (r *rightOfWay) beginQuestion(ctx context.Context) (_ context.Context, end func(), _ error) {
	ctx, cancel := context.WithCancelCause(ctx)
	for {
		r.mu.Lock()
		free := r.kills == 0
		if free {
			r.yield = func() { cancel(errGaveWay) }
		}
		r.mu.Unlock()
		if free {
			return ctx, func() { cancel(nil) }, nil
		}
		select {
		case <-time.After(askPoll):
		case <-ctx.Done():
			cancel(nil)
			return nil, nil, errGaveWay
		}
	}
}

// ask runs one query, and gives way to all other work. A prelude runs before it in the same transaction.
func (c *control) ask(ctx context.Context, prelude, query string) (rows []activity.Row, _ error) {
	db, err := c.get()
	if err != nil {
		return nil, err
	}
	ctx, end, err := c.way.beginQuestion(ctx)
	if err != nil {
		return nil, err
	}
	defer end()
	ctx, giveWay := context.WithCancelCause(ctx)
	defer giveWay(nil)
	waits := db.Stats().WaitCount
	err = onConn(ctx, db, func(conn *sql.Conn, _ peek.Inside) (err error) {
		go func() {
			for ctx.Err() == nil {
				select {
				case <-ctx.Done():
				case <-time.After(queuePatience):
					if db.Stats().WaitCount > waits {
						giveWay(errGaveWay)
					}
				}
			}
		}()
		rows, err = askOn(ctx, conn, prelude, query)
		return err
	})
	return rows, err
}

// onConn runs work on db's connection, and ends it when ctx ends, whatever the driver would do.
func onConn(ctx context.Context, db *sql.DB, work func(*sql.Conn, peek.Inside) error) (err error) {
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
	}()
	conn, err := db.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	var inside peek.Inside
	_ = conn.Raw(func(driverConn any) error { // it fails only once conn is closed
		inside = peek.Conn(driverConn.(driver.Conn))
		return nil
	})
	if inside.Socket != nil { // on a silent network, lib/pq would wait for ever
		stop := context.AfterFunc(ctx, func() { _ = innermost(inside.Socket).Close() })
		defer func() {
			if !stop() { // the socket must not close under a kill
				_ = conn.Raw(func(any) error { return driver.ErrBadConn }) // the error is our own
			}
		}()
	}
	return work(conn, inside)
}

func askOn(ctx context.Context, conn *sql.Conn, prelude, query string) ([]activity.Row, error) {
	if prelude == "" {
		return activity.ScanAll(conn.QueryContext(ctx, query)) //nolint:rowserrcheck // ScanAll does
	}
	tx, err := conn.BeginTx(ctx, &sql.TxOptions{ReadOnly: true})
	if err != nil {
		return nil, err
	}
	defer func() { _ = tx.Rollback() }() // it wrote nothing
	if _, err := tx.ExecContext(ctx, prelude); err != nil {
		return nil, err
	}
	return activity.ScanAll(tx.QueryContext(ctx, query)) //nolint:rowserrcheck // ScanAll does
}
