package faults

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/pgxgate"
)

func TestClassLimitsLeaveNothingInTheSession(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		settings := "select string_agg(name || '=' || setting, ' ' order by name) from pg_settings"
		if r.db.IsMySQL() {
			settings = "select concat_ws(' ', @@max_execution_time, @@innodb_lock_wait_timeout, @@wait_timeout)"
		} else if r.db.IsMariaDB() {
			settings = "select concat_ws(' ', @@max_statement_time, @@innodb_lock_wait_timeout, @@wait_timeout, @@idle_transaction_timeout)"
		}
		h := r.open(t, poolgate.Config{MaxConns: 1, Classes: map[poolgate.Class]poolgate.ClassConfig{
			poolgate.Batch: {MaxStatement: time.Minute, MaxHold: time.Hour},
		}})
		want := r.plain(t, 1).MustText(t, settings)
		Must(t, h.QueryRow(poolgate.WithClass(t.Context(), poolgate.Batch), settings).Scan(new(string)))
		Equal(t, "the next holder's settings", h.MustText(t, settings), want)
	})
}

type change struct{ name, statement, read string }

func changesFor(k Kind) []change {
	if k == MySQL {
		return []change{{"time_zone", "SET time_zone = '+09:00'", "select @@time_zone"}}
	}
	return []change{
		{"timezone", "SET TIME ZONE 'Asia/Tokyo'", "show timezone"},
		{"search_path", "set search_path to tenant_7", "show search_path"},
		{"app.tenant", "select set_config('app.tenant', '7', false)", "select coalesce(current_setting('app.tenant', true), '')"},
	}
}

// openPair returns a pool of one. In pgxgate, other is its second handle.
func (r *rig) openPair(t *testing.T, conns poolgate.ConnConfig) (one, other *Handle) {
	cfg := r.log.Attach(poolgate.Config{MaxConns: 1, Conns: conns})
	second, paired := map[Kind]Kind{Pgx: PgxDB, PgxDB: Pgx}[r.Kind]
	if !paired {
		h := r.Open(t, r.dsn, cfg)
		return h, h
	}
	pool, err := pgxgate.Open(t.Context(), r.dsn, cfg)
	return r.OfPgx(t, pool, err), second.OfPgx(t, pool, err)
}

func TestChangedSettingIsLoggedWithItsLineOrDiscarded(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		for _, discard := range []bool{false, true} {
			for _, c := range changesFor(r.Kind) {
				one, other := r.openPair(t, poolgate.ConnConfig{DiscardChanged: discard})
				before := other.MustText(t, c.read)
				var site string
				Must(t, one.Exec(At(t.Context(), &site), c.statement))
				r.log.Await(t, "settings="+c.name, site, fmt.Sprint("discarded=", discard))
				if after := other.MustText(t, c.read); (after == before) != discard {
					t.Errorf("DiscardChanged %v: %s was %q and is %q for the next holder", discard, c.name, before, after)
				}
			}
		}
	})
}

func TestSettingThatOnlyTheServerReportsIsDiscarded(t *testing.T) {
	each(t, []Kind{Pgx, PgxDB}, func(t *testing.T, r *rig) {
		one, other := r.openPair(t, poolgate.ConnConfig{DiscardChanged: true})
		var site string
		Must(t, one.Exec(At(t.Context(), &site), "do $$ begin execute 'set time zone ''Asia/Tokyo'''; end $$"))
		r.log.Await(t, "settings=timezone", site)
		Equal(t, "the next holder's zone", other.MustText(t, "show timezone"), "UTC")
	})
}

func TestLocalSettingCostsNoConnection(t *testing.T) {
	each(t, Postgres, func(t *testing.T, r *rig) {
		one, other := r.openPair(t, poolgate.ConnConfig{DiscardChanged: true})
		tx := one.MustBegin(t.Context(), t)
		Must(t, tx.Exec(t.Context(), "set local time zone 'Asia/Tokyo'"))
		Must(t, tx.Commit())
		Equal(t, "the next holder's zone", other.MustText(t, "show timezone"), "UTC")
		Equal(t, "dials", len(r.relay.Dials()), 1)
	})
}

// thousandQueries returns how many of 1,000 queries with an argument fail.
func thousandQueries(t *testing.T, h *Handle, enough func() bool) int64 {
	var failed atomic.Int64
	Concurrently(t, 8, 1, func(worker int) error {
		for n := worker * 125; n < (worker+1)*125 && !enough(); n++ {
			got, err := h.Int(t.Context(), "select ?::text::int", fmt.Sprint(n))
			if n%10 == 0 && err == nil {
				// Without this, lib/pq's sessions would find each other's statement, which is the same.
				err = h.Exec(t.Context(), "select 1")
			}
			if err != nil {
				failed.Add(1)
			} else {
				Equal(t, "the answer", got, n)
			}
		}
		return nil
	})
	return failed.Load()
}

func TestPgBouncerInTransactionModeWorksOrTheLogNamesTheFix(t *testing.T) {
	each(t, Postgres, func(t *testing.T, r *rig) {
		Must(t, r.relay.Redirect(r.db.PgBouncer(t, server.PgBouncerOptions{PoolSize: 2}).Addr))
		h := r.Open(t, r.dsn+sessionless(r.Kind), r.log.Attach(poolgate.Config{MaxConns: 8}))
		if failed := thousandQueries(t, h, func() bool { return false }); failed > 0 || len(r.log.With("PgBouncer")) > 0 {
			t.Fatalf("%d queries failed; log: %s", failed, r.log.With())
		}
		// PgBouncer 1.21 and later can carry prepared statements, and then none fails.
		if thousandQueries(t, r.open(t, poolgate.Config{MaxConns: 8}), func() bool { return len(r.log.With("PgBouncer")) > 0 }) > 0 {
			r.log.Await(t, "PgBouncer", strings.TrimPrefix(sessionless(r.Kind), "&"))
		}
	})
}

func TestInMemoryDatabaseOutlivesEveryDefaultLifetime(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		gated := SQLite.Open(t, ":memory:", poolgate.Config{MaxConns: 1})
		recycled := SQLite.Open(t, ":memory:", poolgate.Config{MaxConns: 1, Conns: poolgate.ConnConfig{MaxLifetime: time.Minute}})
		for _, h := range []*Handle{gated, recycled} {
			Must(t, h.Exec(t.Context(), "create table t as select 7 as n"))
		}
		time.Sleep(2 * time.Minute)
		if _, err := recycled.Int(t.Context(), "select n from t"); err == nil {
			t.Error("the data outlived its connection, so this shows nothing")
		}
		recycled.Close()
		time.Sleep(time.Hour)
		Equal(t, "n", gated.MustInt(t, "select n from t"), 7)
	})
}
