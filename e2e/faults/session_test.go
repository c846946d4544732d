package faults

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/pgxgate"
)

func show(ctx context.Context, t *testing.T, h *handle, query string) (value string) {
	t.Helper()
	must(t, h.QueryRow(ctx, query).Scan(&value))
	return value
}

func TestClassLimitsLeaveNothingInTheSession(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		settings := "select string_agg(name || '=' || setting, ' ' order by name) from pg_settings"
		if r.db.IsMySQL() {
			settings = "select concat_ws(' ', @@max_execution_time, @@innodb_lock_wait_timeout, @@wait_timeout)"
		} else if r.db.IsMariaDB() {
			settings = "select concat_ws(' ', @@max_statement_time, @@innodb_lock_wait_timeout, @@wait_timeout, @@idle_transaction_timeout)"
		}
		h := r.open(t, poolgate.Config{MaxConns: 1, Classes: map[poolgate.Class]poolgate.ClassConfig{
			poolgate.Batch: {MaxStatement: time.Minute, MaxHold: time.Hour},
		}})
		want := show(t.Context(), t, r.plain(t, 1), settings)
		show(poolgate.WithClass(t.Context(), poolgate.Batch), t, h, settings)
		if got := show(t.Context(), t, h, settings); got != want {
			t.Errorf("the next holder has\n%s\nwhere a plain connection has\n%s", got, want)
		}
	})
}

type change struct{ name, statement, read string }

func changesFor(k handletest.Kind) []change {
	if k == handletest.MySQL {
		return []change{{"time_zone", "SET time_zone = '+09:00'", "select @@time_zone"}}
	}
	return []change{
		{"timezone", "SET TIME ZONE 'Asia/Tokyo'", "show timezone"},
		{"search_path", "set search_path to tenant_7", "show search_path"},
		{"app.tenant", "select set_config('app.tenant', '7', false)", "select coalesce(current_setting('app.tenant', true), '')"},
	}
}

// openPair returns a pool of one. In pgxgate, other is its second handle.
func (r *rig) openPair(t *testing.T, conns poolgate.ConnConfig) (one, other *handle) {
	cfg := r.logged(poolgate.Config{MaxConns: 1, Conns: conns})
	second, paired := map[handletest.Kind]handletest.Kind{handletest.Pgx: handletest.PgxDB, handletest.PgxDB: handletest.Pgx}[r.Kind]
	if !paired {
		h := r.Open(t, r.dsn, cfg)
		return h, h
	}
	pool, err := pgxgate.Open(t.Context(), r.dsn, cfg)
	return r.OfPgx(t, pool, err), second.OfPgx(t, pool, err)
}

func TestChangedSettingIsLoggedWithItsLineOrDiscarded(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		for _, discard := range []bool{false, true} {
			for _, c := range changesFor(r.Kind) {
				one, other := r.openPair(t, poolgate.ConnConfig{DiscardChanged: discard})
				before := show(t.Context(), t, other, c.read)
				var site string
				must(t, one.Exec(at(t.Context(), &site), c.statement))
				r.log.await(t, "settings="+c.name, site, fmt.Sprint("discarded=", discard))
				if after := show(t.Context(), t, other, c.read); (after == before) != discard {
					t.Errorf("DiscardChanged %v: %s was %q and is %q for the next holder", discard, c.name, before, after)
				}
			}
		}
	})
}

func TestSettingThatOnlyTheServerReportsIsDiscarded(t *testing.T) {
	each(t, kinds{handletest.Pgx, handletest.PgxDB}, func(t *testing.T, r *rig) {
		one, other := r.openPair(t, poolgate.ConnConfig{DiscardChanged: true})
		var site string
		must(t, one.Exec(at(t.Context(), &site), "do $$ begin execute 'set time zone ''Asia/Tokyo'''; end $$"))
		r.log.await(t, "settings=timezone", site)
		if zone := show(t.Context(), t, other, "show timezone"); zone != "UTC" {
			t.Errorf("the next holder is in %s", zone)
		}
	})
}

func TestLocalSettingCostsNoConnection(t *testing.T) {
	each(t, handletest.Postgres, func(t *testing.T, r *rig) {
		one, other := r.openPair(t, poolgate.ConnConfig{DiscardChanged: true})
		tx, err := one.Begin(t.Context())
		must(t, err)
		must(t, tx.Exec(t.Context(), "set local time zone 'Asia/Tokyo'"))
		must(t, tx.Commit())
		if zone, dials := show(t.Context(), t, other, "show timezone"), len(r.relay.Dials()); zone != "UTC" || dials != 1 {
			t.Errorf("zone %s after %d dials; want UTC on the one connection", zone, dials)
		}
	})
}

// thousandQueries returns how many of 1,000 queries with an argument fail.
func thousandQueries(t *testing.T, h *handle, enough func() bool) int {
	var mu sync.Mutex
	var wg sync.WaitGroup
	failed := 0
	for worker := range 8 {
		wg.Go(func() {
			for n := worker * 125; n < (worker+1)*125 && !enough(); n++ {
				got, err := h.Int(t.Context(), "select ?::text::int", fmt.Sprint(n))
				if n%10 == 0 && err == nil {
					// Without this, lib/pq's sessions would find each other's statement, which is the same.
					err = h.Exec(t.Context(), "select 1")
				}
				mu.Lock()
				if err != nil {
					failed++
				} else if got != n {
					t.Errorf("got %d; want %d", got, n)
				}
				mu.Unlock()
			}
		})
	}
	wg.Wait()
	return failed
}

func TestPgBouncerInTransactionModeWorksOrTheLogNamesTheFix(t *testing.T) {
	each(t, handletest.Postgres, func(t *testing.T, r *rig) {
		must(t, r.relay.Redirect(r.db.PgBouncer(t, server.PgBouncerOptions{PoolSize: 2}).Addr))
		h := r.Open(t, r.dsn+sessionless(r.Kind), r.logged(poolgate.Config{MaxConns: 8}))
		if failed := thousandQueries(t, h, func() bool { return false }); failed > 0 || len(r.log.with()) > 0 {
			t.Fatalf("%d queries failed; log: %s", failed, r.log.with())
		}
		// PgBouncer 1.21 and later can carry prepared statements, and then none fails.
		if thousandQueries(t, r.open(t, poolgate.Config{MaxConns: 8}), func() bool { return len(r.log.with()) > 0 }) > 0 {
			r.log.await(t, "PgBouncer", strings.TrimPrefix(sessionless(r.Kind), "&"))
		}
	})
}

func TestInMemoryDatabaseOutlivesEveryDefaultLifetime(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		gated := handletest.SQLite.Open(t, ":memory:", poolgate.Config{MaxConns: 1})
		recycled := handletest.SQLite.Open(t, ":memory:", poolgate.Config{MaxConns: 1, Conns: poolgate.ConnConfig{MaxLifetime: time.Minute}})
		for _, h := range []*handle{gated, recycled} {
			must(t, h.Exec(t.Context(), "create table t as select 7 as n"))
		}
		time.Sleep(2 * time.Minute)
		if _, err := recycled.Int(t.Context(), "select n from t"); err == nil {
			t.Error("the data outlived its connection, so this shows nothing")
		}
		recycled.Close()
		time.Sleep(time.Hour)
		if n := mustInt(t, gated.Session, "select n from t"); n != 7 {
			t.Errorf("got %d; want 7", n)
		}
	})
}
