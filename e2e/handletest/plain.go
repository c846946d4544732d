package handletest

import (
	"context"
	"database/sql"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
)

// Plain opens the same kind of handle with no gate, to show that a test's
// fault is real. Gate and Shutdown are nil. Close does not wait for holders.
func (k Kind) Plain(t testing.TB, dsn string, maxConns int) *Handle {
	t.Helper()
	h := &Handle{}
	if k == Pgx {
		config, err := pgxpool.ParseConfig(dsn)
		if err != nil {
			t.Fatal(err)
		}
		config.MaxConns = int32(maxConns)
		if h.Pgx, err = pgxpool.NewWithConfig(context.Background(), config); err != nil {
			t.Fatal(err)
		}
		h.Session, h.Close = Session{kind: k, pgx: h.Pgx}, func() { go h.Pgx.Close() }
	} else {
		var err error
		if h.DB, err = sql.Open(k.Driver, dsn); err != nil {
			t.Fatal(err)
		}
		h.DB.SetMaxOpenConns(maxConns)
		h.DB.SetMaxIdleConns(maxConns)
		h.Session, h.Close = Session{kind: k, sql: h.DB}, func() { go h.DB.Close() }
	}
	t.Cleanup(h.Close)
	return h
}
