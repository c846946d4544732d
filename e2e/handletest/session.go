package handletest

import (
	"context"
	"database/sql"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/internal/testkit/expect"
)

// Session runs statements on a pool, a transaction or a pinned connection.
// Placeholders are written as ?.
type Session struct {
	kind Kind
	sql  interface {
		ExecContext(context.Context, string, ...any) (sql.Result, error)
		QueryContext(context.Context, string, ...any) (*sql.Rows, error)
		QueryRowContext(context.Context, string, ...any) *sql.Row
	}
	pgx interface {
		Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
		Query(context.Context, string, ...any) (pgx.Rows, error)
		QueryRow(context.Context, string, ...any) pgx.Row
	}
}

// Exec runs a statement.
func (s Session) Exec(ctx context.Context, query string, args ...any) (err error) {
	if s.pgx != nil {
		_, err = s.pgx.Exec(ctx, s.kind.Bind(query), args...)
	} else {
		_, err = s.sql.ExecContext(ctx, s.kind.Bind(query), args...)
	}
	return err
}

// Row is a result that holds its connection until it is scanned.
type Row interface{ Scan(...any) error }

// QueryRow runs a query for one row.
func (s Session) QueryRow(ctx context.Context, query string, args ...any) Row {
	if s.pgx != nil {
		return s.pgx.QueryRow(ctx, s.kind.Bind(query), args...)
	}
	return s.sql.QueryRowContext(ctx, s.kind.Bind(query), args...)
}

// Int runs a query for one integer.
func (s Session) Int(ctx context.Context, query string, args ...any) (n int, err error) {
	err = s.QueryRow(ctx, query, args...).Scan(&n)
	return n, err
}

// MustInt is Int that ends the test on an error, or if no answer comes.
func (s Session) MustInt(t testing.TB, query string, args ...any) (n int) {
	t.Helper()
	expect.Must(t, s.QueryRow(Within(t, time.Minute), query, args...).Scan(&n))
	return n
}

// MustText is MustInt for a string.
func (s Session) MustText(t testing.TB, query string) (text string) {
	t.Helper()
	expect.Must(t, s.QueryRow(Within(t, time.Minute), query).Scan(&text))
	return text
}

// Rows is an open result.
type Rows interface {
	Row
	Next() bool
	Err() error
	Close()
}

type sqlRows struct{ *sql.Rows }

func (r sqlRows) Close() { _ = r.Rows.Close() } // Err has the error

// Query runs a query.
func (s Session) Query(ctx context.Context, query string, args ...any) (Rows, error) {
	if s.pgx != nil {
		return s.pgx.Query(ctx, s.kind.Bind(query), args...)
	}
	rows, err := s.sql.QueryContext(ctx, s.kind.Bind(query), args...) //nolint:rowserrcheck // the caller's to check
	return sqlRows{rows}, err
}

// Tx is a transaction. Commit and Rollback use the context given to Begin.
type Tx struct {
	Session
	Commit, Rollback func() error
}

// Begin starts a transaction.
func (h *Handle) Begin(ctx context.Context) (*Tx, error) { return h.begin(ctx, false) }

// MustBegin is Begin that ends the test on an error.
func (h *Handle) MustBegin(ctx context.Context, t testing.TB) *Tx {
	t.Helper()
	tx, err := h.Begin(ctx)
	expect.Must(t, err)
	return tx
}

// BeginReadOnly starts a read-only transaction.
func (h *Handle) BeginReadOnly(ctx context.Context) (*Tx, error) { return h.begin(ctx, true) }

func (h *Handle) begin(ctx context.Context, readOnly bool) (*Tx, error) {
	if h.Pgx == nil {
		tx, err := h.DB.BeginTx(ctx, &sql.TxOptions{ReadOnly: readOnly})
		if err != nil {
			return nil, err
		}
		return &Tx{Session{kind: h.kind, sql: tx}, tx.Commit, tx.Rollback}, nil
	}
	var opts pgx.TxOptions
	if readOnly {
		opts.AccessMode = pgx.ReadOnly
	}
	tx, err := h.Pgx.BeginTx(ctx, opts)
	if err != nil {
		return nil, err
	}
	return &Tx{Session{kind: h.kind, pgx: tx}, func() error { return tx.Commit(ctx) }, func() error { return tx.Rollback(ctx) }}, nil
}

// Pinned is one connection, kept until Release, which may be called twice.
type Pinned struct {
	Session
	Release func()
}

// Pin takes a connection and holds it.
func (h *Handle) Pin(ctx context.Context) (*Pinned, error) {
	if h.Pgx != nil {
		conn, err := h.Pgx.Acquire(ctx)
		if err != nil {
			return nil, err
		}
		return &Pinned{Session{kind: h.kind, pgx: conn}, conn.Release}, nil
	}
	conn, err := h.DB.Conn(ctx)
	if err != nil {
		return nil, err
	}
	return &Pinned{Session{kind: h.kind, sql: conn}, func() { _ = conn.Close() }}, nil // it fails only if closed already
}
