package pgxgate

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/internal/pool/reads"
)

// Reads is a handle for short, stand-alone reads. It is safe for concurrent use.
//
// A read runs at once if a connection is free. Reads that would wait are sent
// together on one connection, if they are of one class and tenant. Each caller
// gets its own rows or error, and sees every commit that ended before its call.
//
// Every statement runs in a read-only transaction that is rolled back, so a write
// fails. A group shares that transaction, and so the value of now(). A read may
// run twice, and may still run after its caller has left.
type Reads struct{ sender *reads.Sender }

// Reads returns the pool's handle for short reads, on the same connections.
func (p *Pool) Reads() *Reads { return p.shared().reads() }

// Query is [pgxpool.Pool.Query]. The rows must be closed. Their Conn method may return nil.
func (r *Reads) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	rows := r.sender.Query(ctx, sql, args)
	return rows, rows.Err()
}

// QueryRow is [pgxpool.Pool.QueryRow].
func (r *Reads) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return reads.Row{Rows: r.sender.Query(ctx, sql, args)}
}

// Exec runs a read and discards its rows.
func (r *Reads) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	rows := r.sender.Query(ctx, sql, args)
	rows.Close()
	return rows.CommandTag(), rows.Err()
}
