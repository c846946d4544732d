package handletest

import (
	"context"
	"database/sql"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/internal/testkit/expect"
)

// Plain opens the same kind of handle with no gate, to show that a test's
// fault is real. Gate and Shutdown are nil. Close does not wait for holders.
func (k Kind) Plain(t testing.TB, dsn string, maxConns int) *Handle {
	t.Helper()
	h := &Handle{}
	if k == Pgx {
		config, err := pgxpool.ParseConfig(dsn)
		expect.Must(t, err)
		config.MaxConns = int32(maxConns)
		h.Pgx, err = pgxpool.NewWithConfig(context.Background(), config)
		expect.Must(t, err)
		h.Session, h.Close = Session{kind: k, pgx: h.Pgx}, func() { go h.Pgx.Close() }
	} else {
		var err error
		h.DB, err = sql.Open(k.Driver, dsn)
		expect.Must(t, err)
		h.DB.SetMaxOpenConns(maxConns)
		h.DB.SetMaxIdleConns(maxConns)
		h.Session, h.Close = Session{kind: k, sql: h.DB}, func() { go h.DB.Close() }
	}
	t.Cleanup(h.Close)
	return h
}
