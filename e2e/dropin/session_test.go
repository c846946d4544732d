package dropin

import (
	"context"
	"errors"
	"math"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
)

// settings is what the tests of session state need to know of a database.
type settings struct {
	// atConnect is run by a connect hook, and state shows all that a change may touch.
	atConnect, state string
	// changes each alter state. A ? is given "7". The first is the plainest.
	changes []string
	// harmless change nothing that outlasts a transaction.
	harmless []string
}

var padding = "/* " + strings.Repeat("padding ", 2000) + "*/"

var postgresSettings = settings{
	atConnect: "set app.region = 'eu'; set lock_timeout = '77s'",
	state: `select concat_ws('|', pg_backend_pid(), current_user, session_user, coalesce(current_setting('app.tenant', true), ''),
		current_setting('app.region', true), current_setting('lock_timeout'), current_setting('timezone'),
		current_setting('search_path'), current_setting('default_transaction_isolation'))`,
	changes: []string{
		"set app.tenant = '7'",
		"\n\tSET SESSION app.tenant TO 7;",
		"/* a /* nested */ comment */ set app.tenant = '7'",
		"-- name: SetTenant :exec\nset app.tenant = '7'",
		"set/**/app.tenant = '7'",
		"select ';'; set app.tenant = '7'",
		"select $$'$$; set local work_mem = '5MB'; set app.tenant = '7'; set lock_timeout = 1000",
		`set "app.tenant" = '7'`,
		`set "app"."tenant" = '7'`,
		"set app.tenant = '6'; set app.tenant = '7'",
		"select set_config('app.tenant', '7', false)",
		"SELECT pg_catalog.SET_CONFIG ('app.tenant', '7', FALSE)",
		"select Set_Config('app.tenant', ?, false)",
		"select set_config('app.' || 'tenant', ?, 1 = 0)",
		"select set_config('work_mem', '5MB', true), set_config('app.tenant', '7', 'f')",
		"select 1, " + padding + " set_config('app.tenant', '7', false)",
		padding + " set app.tenant = '7'",
		"do $$ begin perform set_config('app.tenant', '7', false); end $$",
		"set role pg_monitor",
		"set session authorization pg_monitor",
		"set time zone 'Asia/Shanghai'",
		"set schema 'elsewhere'",
		"set search_path to elsewhere, public",
		"set session characteristics as transaction isolation level serializable",
		"set app.region = 'us'",
		"reset app.region",
		"set lock_timeout to default",
		"reset all",
	},
	harmless: []string{"set local app.tenant = '7'", "select set_config('app.tenant', '7', true)", "update t set n = 2"},
}

var mysqlSettings = settings{
	atConnect: "set @region = 'eu', session lock_wait_timeout = 77",
	state: `select concat_ws('|', connection_id(), database(), @tenant, @region, @@lock_wait_timeout, @@time_zone, @@sql_mode,
		@@foreign_key_checks, @@character_set_client, @@character_set_results, @@collation_connection, @@tx_isolation)`,
	changes: []string{
		"set time_zone = '+08:00'",
		"SET SESSION sql_mode = 'ANSI_QUOTES'",
		"set local foreign_key_checks = 0", // which in MySQL means the session
		"set @@foreign_key_checks = 0",
		"set @@SESSION.time_zone := '+08:00'",
		"set `time_zone` = '+08:00'",
		"/* a comment */ set time_zone = '+08:00'",
		"# a comment\nset time_zone = '+08:00'",
		"/*!40014 SET FOREIGN_KEY_CHECKS=0 */",
		padding + " set time_zone = '+08:00'",
		`do '\';'; set time_zone = '+08:00'`,
		"set names latin1",
		"set character set latin1",
		"set sql_mode = concat('ANSI_QUOTES', ',', 'NO_ZERO_DATE'), @tenant = 7, @@time_zone = '+08:00'",
		"set session transaction isolation level serializable",
		"use information_schema",
		"USE `information_schema`",
		"set @tenant = 7",
		"set @`tenant` = ?",
		"select @tenant := 7",
		"select 7 into @tenant",
		"set @region = 'us'",
		"set lock_wait_timeout = default",
	},
	harmless: []string{"update t set n = 2", "insert into t set n = 3"},
}

func (s subject) settings(dsn string) (settings, string) {
	if s.Kind == MySQL {
		set := mysqlSettings
		if server.IsMySQL() {
			set.state = strings.Replace(set.state, "@@tx_isolation", "@@transaction_isolation", 1)
		}
		return set, dsn + "&multiStatements=true"
	}
	return postgresSettings, dsn
}

// holders are the ways to keep a connection for several statements.
var holders = map[string]func(*testing.T, *Handle) (on Session, release func()){
	"a transaction": func(t *testing.T, h *Handle) (Session, func()) {
		tx := h.MustBegin(t.Context(), t)
		return tx.Session, func() { Must(t, tx.Commit()) }
	},
	"a pinned connection": func(t *testing.T, h *Handle) (Session, func()) {
		conn := h.Hold(t, 1)[0]
		return conn.Session, conn.Release
	},
}

func TestHoldersSettingsAreUndoneOnTheSameConnection(t *testing.T) {
	each(t, Servers, gated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		set, dsn := s.settings(dsn)
		var h *Handle
		var other *Pinned
		undone := func(what string, change func()) {
			if h == nil {
				h = s.openHooked(t, dsn, 2, hooks{connect: func(_ context.Context, exec func(string) error) error { return exec(set.atConnect) }})
				other = h.Hold(t, 1)[0] // so that the rest share one connection
			}
			before := h.MustText(t, set.state)
			if !strings.Contains(before, "|eu|77") {
				t.Fatalf("the connect hook's settings are missing from %s", before)
			}
			change()
			after := h.MustText(t, set.state)
			// Where the text does not show which settings change, only a new session undoes them.
			if strings.Contains(what, "reset all") || strings.Contains(what, "||") {
				_, before, _ = strings.Cut(before, "|")
				_, after, _ = strings.Cut(after, "|")
			}
			if after != before {
				t.Errorf("after %s, the next holder has\n%s; want\n%s", strings.Replace(what, padding, "/* 16 kB */", 1), after, before)
				other.Release()
				h.Close()
				h = nil
			}
		}
		for name, hold := range holders {
			for _, change := range set.changes {
				undone(name+" ran "+change, func() {
					on, release := hold(t, h)
					defer release()
					before := on.MustText(t, set.state)
					Must(t, on.Exec(t.Context(), change, []any{"7"}[:strings.Count(change, "?")]...))
					if on.MustText(t, set.state) == before {
						t.Errorf("%s changed nothing for its own holder", change)
					}
				})
			}
		}
		for name, change := range otherWaysToSet(t, s, set.changes[0]) {
			undone(name, func() { change(h) })
		}
	})
}

func otherWaysToSet(t *testing.T, s subject, change string) map[string]func(*Handle) {
	ctx := t.Context()
	ways := map[string]func(*Handle){
		"a query": func(h *Handle) {
			conn := h.Hold(t, 1)[0]
			defer conn.Release()
			rows, err := conn.Query(ctx, change)
			Must(t, err)
			rows.Close()
		},
		"a text that fails after the change": func(h *Handle) {
			conn := h.Hold(t, 1)[0]
			defer conn.Release()
			Fails(t, "the text", conn.Exec(ctx, "begin; "+change+"; commit; select * from nowhere"))
		},
	}
	if s.Kind != Pgx {
		ways["a prepared statement"] = func(h *Handle) {
			stmt, err := h.DB.PrepareContext(ctx, change)
			Must(t, err)
			defer stmt.Close()
			tx, err := h.DB.BeginTx(ctx, nil)
			Must(t, err)
			_, err = tx.Stmt(stmt).Exec()
			Must(t, errors.Join(err, tx.Commit()))
		}
		return ways
	}
	ways["a prepared statement"] = func(h *Handle) {
		for range 2 { // the second holder finds it prepared
			Must(t, pgx.BeginFunc(ctx, h.Pgx, func(tx pgx.Tx) error {
				_, unprepared := tx.Prepare(ctx, "tenant", change)
				_, err := tx.Exec(ctx, "tenant")
				return errors.Join(unprepared, err)
			}))
		}
	}
	ways["a batch"] = func(h *Handle) {
		var batch pgx.Batch
		batch.Queue("select 1")
		batch.Queue("select set_config($1, $2, $3)", "app.tenant", "7", false)
		Must(t, pgx.BeginFunc(ctx, h.Pgx, func(tx pgx.Tx) error { return tx.SendBatch(ctx, &batch).Close() }))
	}
	return ways
}

func TestHoldersThatSetNothingSendNoMoreThanOnTheBarePool(t *testing.T) {
	each(t, Servers, gated, func(t *testing.T, s subject) {
		db, _ := s.RecycledDB(t)
		db.Exec(t, "create table t (n int)")
		r, dsn := db.Relay(t)
		set, dsn := s.settings(dsn)
		var sent atomic.Int64
		r.WithholdRequest(func([]byte) bool { sent.Add(1); return false })
		// The fewest, since a round may also dial, prepare or ping.
		requests := func(h *Handle) int64 {
			fewest := int64(math.MaxInt64)
			for range 6 {
				before := sent.Load()
				tx := h.MustBegin(t.Context(), t)
				for _, query := range set.harmless {
					Must(t, tx.Exec(t.Context(), query))
				}
				Must(t, tx.Commit())
				h.MustInt(t, "select 1")
				fewest = min(fewest, sent.Load()-before)
			}
			return fewest
		}
		if got, want := requests(s.open(t, dsn, 2)), requests(s.Plain(t, dsn, 2)); got > want || want == 0 {
			t.Errorf("%d requests; the bare pool sends %d", got, want)
		}
	})
}

func TestSettingsStayInAPoolOfOne(t *testing.T) {
	each(t, Servers, bareAndGated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		set, dsn := s.settings(dsn)
		for name, hold := range holders {
			pools := []*Handle{s.open(t, dsn, 1)}
			if s.Kind != Pgx {
				pools = append(pools, s.open(t, dsn, 4))
				pools[1].DB.SetMaxOpenConns(1)
			}
			for _, h := range pools {
				on, release := hold(t, h)
				Must(t, on.Exec(t.Context(), set.changes[0]))
				changed := on.MustText(t, set.state)
				release()
				Equal(t, "after "+name, h.MustText(t, set.state), changed)
			}
		}
	})
}

func TestLoneSetOnThePoolStaysAndIsLogged(t *testing.T) {
	each(t, Servers, bareAndGated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		set, dsn := s.settings(dsn)
		var log Log
		h := s.openWith(t, dsn, log.Attach(s.config(2)))
		h.Hold(t, 1)
		before := h.MustText(t, set.state)
		Must(t, h.Exec(t.Context(), set.changes[0]))
		if h.MustText(t, set.state) == before {
			t.Errorf("%s was undone", set.changes[0])
		}
		if s.mode == poolgate.Enforce {
			log.Await(t, strings.Fields(set.changes[0])[1])
		}
	})
}

// withTable returns a database with an empty table t. committed counts the rows
// that have been committed since it was last called.
func (s subject) withTable(t *testing.T) (dsn string, committed func() int) {
	_, dsn = s.RecycledDB(t)
	outside, total := s.Plain(t, dsn, 1), 0
	Must(t, outside.Exec(t.Context(), "create table t (n int)"))
	return dsn, func() int {
		before := total
		total = outside.MustInt(t, "select count(*) from t")
		return total - before
	}
}

func TestNoCallerLandsInAnothersTransaction(t *testing.T) {
	each(t, All, gated, func(t *testing.T, s subject) {
		openers := []string{"begin", "/* by hand */ BEGIN;", "start transaction"}
		switch s.Kind {
		case MySQL:
			openers = append(openers, "set autocommit = 0", "SET @@session.autocommit = OFF", "xa start '"+string(s.mode)+"'")
		case SQLite:
			openers[2] = "savepoint a"
		default:
			openers = append(openers, "select 1; begin")
		}
		dsn, committed := s.withTable(t)
		for _, opener := range openers {
			for _, pinned := range []bool{false, true} {
				h := s.open(t, dsn, 2)
				if pinned {
					conn := h.Hold(t, 1)[0]
					Must(t, conn.Exec(t.Context(), opener))
					conn.Release()
				} else if err := h.Exec(t.Context(), opener); opener == "begin" && s.Kind == Pq {
					Is(t, err, poolgate.ErrLoneBegin) // elsewhere it need not be turned down
				}
				Must(t, start(t, func() error { return h.Exec(t.Context(), "insert into t values (1)") })())
				if committed() != 1 {
					t.Errorf("after %q (pinned: %v), another caller's insert returned nil and was not committed", opener, pinned)
				}
				h.Close()
			}
		}
	})
}

// pgx's bare pools drop a connection that comes back in a transaction, so no such script works on them.
func TestScriptFromBeginToCommitWorksOrFailsLoudly(t *testing.T) {
	each(t, []Kind{Pq, MySQL, SQLite}, bareAndGated, func(t *testing.T, s subject) {
		dsn, committed := s.withTable(t)
		for _, size := range []int{1, 3} {
			for end, want := range map[string]int{"commit": 2, "rollback": 0} {
				h := s.open(t, dsn, size)
				var err error
				for _, query := range []string{"begin", "insert into t values (1)", "insert into t values (2)", end} {
					if err = h.Exec(t.Context(), query); err != nil {
						want = 0
						break
					}
				}
				if got := committed(); got != want || err != nil && size == 1 {
					t.Errorf("%s in a pool of %d: %d rows and %v; want %d rows", end, size, got, err, want)
				}
				closeHandle(t, h)
			}
		}
	})
}

// pgx's own driver shares statements by their text.
func TestTwoPreparesOfOneTextShareNothing(t *testing.T) {
	each(t, []Kind{Pq, MySQL}, bareAndGated, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		db.Exec(t, "create table t (price float4)")
		h, insert := s.open(t, dsn, 1), s.Bind("insert into t values (?)")
		old, err := h.DB.Prepare(insert)
		Must(t, err)
		defer old.Close()
		db.Exec(t, "drop table t")
		if _, err := h.DB.Prepare(insert); err == nil {
			t.Error("an insert into a missing table was prepared")
		}
		db.Exec(t, "create table t (price numeric(12, 2))")
		fresh, err := h.DB.Prepare(insert)
		Must(t, err)
		defer fresh.Close()
		for range 2 {
			_, err = fresh.Exec("1234567.89")
			Must(t, errors.Join(err, old.Close()))
		}
		Equal(t, "exact prices", db.Int(t, "select count(*) from t where price = 1234567.89"), 2)
	})
}
