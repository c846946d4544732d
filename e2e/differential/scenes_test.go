package differential

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/lab/relay"
)

// A scene is a step of several calls. It starts with no connection held.
type scene struct {
	fits func(*side) bool
	play func(*side)
}

func always(*side) bool { return true }

func relayed(s *side) bool { return s.network == "relay" || s.network == "slow" }

var scenes = map[string]scene{
	"wait-in-vain":      {always, waitInVain},
	"wait-for-release":  {always, waitForRelease},
	"cancel-in-rows":    {always, cancelInRows},
	"cancel-tx":         {func(s *side) bool { return s.sql != nil }, cancelTx},
	"cancel-in-copy":    {func(s *side) bool { return s.kind == pgxPool }, cancelInCopy},
	"cancel-in-silence": {func(s *side) bool { return relayed(s) && s.kind != libpq }, cancelInSilence},
	"cancel-at-random":  {always, cancelAtRandom},
	"crowd":             {always, crowd},
	"change-column":     {func(s *side) bool { return s.kind == libpq }, changeColumn},
	"change-setting":    {func(s *side) bool { return s.dialect.set != nil }, changeSetting},
	"lone-begin":        {func(s *side) bool { return s.sql != nil && s.dialect.capture != nil && s.oneIn(2) }, loneBegin},
	"lose-reply":        {relayed, loseReply},
	"deadlock":          {func(s *side) bool { return s.kind == goMySQL && s.limit > 1 }, deadlock},
	"panic-in-value":    {func(s *side) bool { return s.oneIn(2) }, panicInValue},
	"panic-in-hook":     {func(s *side) bool { return (s.hooks || s.tracer) && s.oneIn(2) }, panicInHook},
}

func (s *side) insert(ctx context.Context, q querier, id int) error {
	return q.exec(ctx, s.sqlOf(insert), id, "scene")
}

// ok ends the program if a call that cannot fail on a bare pool has failed.
func (s *side) ok(err error) {
	if err != nil {
		s.fail(failure{got: describe(err), want: "no error"})
	}
}

// waitInVain calls a full pool with a context that ends.
func waitInVain(s *side) {
	conns, release, err := s.pinAll()
	defer release()
	s.ok(err)
	for _, c := range conns {
		s.ok(c.exec(s.context(), "select 1"))
	}
	ctx, cancel := context.WithTimeout(s.context(), 20*time.Millisecond)
	defer cancel()
	want := context.DeadlineExceeded
	if s.oneIn(2) {
		ctx, cancel = context.WithCancel(s.context())
		want = context.Canceled
		time.AfterFunc(20*time.Millisecond, cancel)
	}
	holdsAll, pins := s.oneIn(2), s.oneIn(2)
	wait := func() {
		if !pins {
			err = s.insert(ctx, s.querier(), s.number*10)
		} else if _, release, pinErr := s.querier().pin(ctx); pinErr == nil {
			release()
		} else {
			err = pinErr
		}
	}
	if holdsAll {
		wait()
	} else {
		<-spawn(wait)
	}
	s.note("pins:", pins, allowRefusal(err, want, holdsAll))
}

// waitForRelease has a caller wait for the connection that another releases.
func waitForRelease(s *side) {
	if s.limit > 1 {
		defer s.pinAllButOne()()
	}
	_, release, err := s.querier().pin(s.context())
	s.ok(err)
	s.unordered = true
	done := spawn(func() {
		err = s.insert(context.WithValue(s.context(), callKey{}, "waiter"), s.querier(), s.number*10)
	})
	s.note("served while the pool is full:", ended(done, 20*time.Millisecond))
	release()
	<-done
	s.note(err)
	s.awaitRelease(s.limit - 1)
}

func (s *side) pinAllButOne() (release func()) {
	s.limit--
	defer func() { s.limit++ }()
	_, release, err := s.pinAll()
	s.ok(err)
	return release
}

func cancelInRows(s *side) {
	ctx, cancel := context.WithCancel(s.context())
	defer cancel()
	var rows interface {
		Next() bool
		Err() error
	}
	var err error
	if s.sql != nil {
		rows, err = s.sql.QueryContext(ctx, s.dialect.stallInRows)
	} else {
		rows, err = s.pgx.Query(ctx, s.dialect.stallInRows)
	}
	s.ok(err)
	s.note(rows.Next())
	s.await("the statement to stall", func() bool { return s.kind == modernc || s.db.stalling() })
	for cancel(); rows.Next(); {
	}
	s.note(rows.Err())
	s.allowKill()
}

// cancelTx ends the context of a *sql.Tx, which makes database/sql roll it back.
func cancelTx(s *side) {
	ctx, cancel := context.WithCancel(s.context())
	defer cancel()
	tx, commit, _, err := s.querier().begin(ctx)
	s.ok(err)
	s.note(s.insert(s.context(), tx, s.number*10))
	if s.kind == libpq && s.oneIn(2) { // the other drivers let the statement run on
		defer s.cancelWhenStalled(cancel)()
		s.note(tx.exec(s.context(), s.dialect.stall))
	}
	cancel()
	s.awaitReturns()
	s.require(commit() != nil && s.db.count(s.number*10, s.number*10) == 0, "a rollback", "a commit")
	s.racy = s.kind == libpq // it races its rollback with a cancel request
	s.allowGrace()
}

// cancelInCopy has a source that stops quietly when its context ends.
func cancelInCopy(s *side) {
	ctx, cancel := context.WithCancel(s.context())
	defer cancel()
	_, err := s.copyRows(ctx, s.pgx, s.number*10, 8, func() error {
		cancel()
		time.Sleep(15 * time.Millisecond) // for pgx to notice, and within the grace
		return nil
	})
	s.note("failed:", err != nil, "rows:", s.db.count(s.number*10, s.number*10+9))
	s.racy = true
}

// cancelInSilence ends a context while its first request gets no answer. That
// request may be a handshake, a ping or the statement. lib/pq would not return.
func cancelInSilence(s *side) {
	ctx, cancel := context.WithCancel(s.context())
	defer cancel()
	var armed atomic.Bool // a trap cannot be taken back
	armed.Store(true)
	defer armed.Store(false)
	// A gated pool identifies a new MySQL session, for allowKill, before it sends the statement.
	withheld := s.db.relay.WithholdRequest(func(request []byte) bool {
		return armed.Load() && (s.dialect != mariadb || relay.Contains("select 1")(request))
	})
	defer s.db.relay.Thaw()
	go func() {
		select {
		case <-withheld:
			cancel()
		case <-ctx.Done():
		}
	}()
	s.note(classify(s.querier().exec(ctx, "select 1")))
	s.unordered = true
	s.allowKill()
	// Without a hook to decide it, whether pgx pings first depends on the clock.
	s.racy = s.dialect == postgres && !s.hooks
}

// interrupted matches the errors that bare pools give when a context ends at
// a random instant, other than the context's own.
var interrupted = regexp.MustCompile(`57014|bad connection|invalid connection|already been committed|conn closed|closed network connection|interrupted|database is locked|operation was canceled|i/o timeout`)

// cancelAtRandom has several callers write, with contexts that end at any instant.
func cancelAtRandom(s *side) {
	var wg sync.WaitGroup
	for caller := range pick(s, 1, 1, s.size+2) {
		first, n := 1000*(caller+1), 1
		after, byDeadline := time.Duration(s.rng.ExpFloat64()*float64(pick(s, 200, 2000, 20000)))*time.Microsecond, s.oneIn(2)
		write := func(ctx context.Context) error { return s.insert(ctx, s.querier(), first) }
		if s.oneIn(2) {
			n, write = 2, func(ctx context.Context) error { return s.insertTwo(ctx, first) }
		} else if s.kind == pgxPool && s.oneIn(2) {
			n, write = 900, func(ctx context.Context) error {
				_, err := s.copyRows(ctx, s.pgx, first, 900, nil)
				return err
			}
		}
		wg.Go(func() {
			ctx, cancel := context.WithCancel(s.context())
			defer cancel()
			if byDeadline {
				ctx, cancel = context.WithTimeout(ctx, after)
				defer cancel()
			} else {
				time.AfterFunc(after, cancel)
			}
			err := write(ctx)
			rows := s.db.count(first, first+999)
			s.require(rows == n || rows == 0 && err != nil, "all rows, or none and an error", rows, "of", n, classify(err))
			s.require(rows == 0 || !errors.Is(err, poolgate.ErrOverloaded), "no effect of a refused call", rows, "rows")
			if err != nil {
				known := errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)
				s.require(known || interrupted.MatchString(err.Error()), "an error that a bare pool gives", describe(err))
			}
		})
	}
	wg.Wait()
	s.racy = true
}

func (s *side) insertTwo(ctx context.Context, first int) error {
	tx, commit, rollback, err := s.querier().begin(ctx)
	if err != nil {
		return err
	}
	for id := first; id < first+2; id++ {
		if err := s.insert(ctx, tx, id); err != nil {
			_ = rollback()
			return err
		}
	}
	return commit()
}

// crowd has more callers than connections. All are served, within the cap, on
// sessions that no hook has since prepared for another caller.
func crowd(s *side) {
	var (
		wg      sync.WaitGroup
		holders atomic.Int64
	)
	for caller := range 2*s.size + 1 {
		wg.Go(func() {
			name := fmt.Sprint("tenant ", caller)
			ctx := context.WithValue(s.context(), callKey{}, name)
			conn, release, err := s.querier().pin(ctx)
			s.ok(err)
			defer release()
			var id string
			s.ok(conn.row(ctx, "select "+s.dialect.session).Scan(&id))
			n := holders.Add(1)
			defer holders.Add(-1)
			s.require(n <= int64(s.limit), "no more holders than the cap", n)
			s.mu.Lock()
			tenant := s.preparedFor[id]
			s.mu.Unlock()
			// database/sql may dial for nobody.
			s.require(tenant == name || tenant == nil, "a session prepared for its caller", "one for another")
			time.Sleep(time.Millisecond)
		})
	}
	wg.Wait()
	s.racy = true
}

// changeColumn prepares one text before and after its parameter's type changes.
func changeColumn(s *side) {
	must(s.db.observer.Exec("drop table if exists price; create table price (v real)"))
	for range 2 {
		stmt, err := s.sql.PrepareContext(s.context(), "insert into price values ($1)")
		s.ok(err)
		defer stmt.Close()
		_, err = stmt.ExecContext(s.context(), "1234567.89")
		s.note(err, s.db.table("select v::text from price order by 1"))
		must(s.db.observer.Exec("alter table price alter v type numeric"))
	}
}

// changeSetting changes a session setting, and has the next holders read it.
func changeSetting(s *side) {
	ctx, set := s.context(), pick(s, s.dialect.set...)
	show := func(q querier) (v string) {
		s.ok(q.row(ctx, s.dialect.show).Scan(&v))
		return v
	}
	change := func(q querier) string {
		var id string
		s.ok(q.row(ctx, "select "+s.dialect.session).Scan(&id))
		s.ok(q.exec(ctx, fmt.Sprintf(set, "7")))
		s.note(show(q))
		return id
	}
	var changed string
	if s.oneIn(2) {
		tx, commit, _, err := s.querier().begin(ctx)
		s.ok(err)
		changed = change(tx)
		s.ok(commit())
	} else {
		conn, release, err := s.querier().pin(ctx)
		s.ok(err)
		changed = change(conn)
		release()
	}
	s.settle()
	conns, release, err := s.pinAll()
	defer release()
	s.ok(err)
	for _, c := range conns {
		var id string
		s.ok(c.row(ctx, "select "+s.dialect.session).Scan(&id))
		if got, want := show(c), s.allowedSetting("7", "4"); id == changed {
			s.require(got == want, "the setting "+want, got)
		}
		s.ok(c.exec(ctx, fmt.Sprintf(set, "4")))
	}
}

// loneBegin opens a transaction behind database/sql's back, before another caller writes.
func loneBegin(s *side) {
	_ = s.querier().exec(s.context(), pick(s, s.dialect.capture...)) // a gated pool may refuse it
	var err error
	ctx, cancel := context.WithTimeout(s.context(), 300*time.Millisecond) // in a pool of one it waits for the script
	defer cancel()
	<-spawn(func() { err = s.insert(ctx, s.querier(), 1000) })
	s.require(err != nil || s.db.count(1000, 1000) == 1 || s.allowCapture(), "a committed row", "nil and no row")
	s.end()
}

// loseReply cuts the connection after the server has run an insert.
func loseReply(s *side) {
	s.db.relay.DropReply(relay.Contains("'lost'"))
	err := s.querier().exec(s.context(), fmt.Sprintf(string(insert), "1000", "'lost'", s.dialect.session))
	rerun := err == nil || regexp.MustCompile(`(?i)duplicate`).MatchString(err.Error())
	s.require(!rerun || s.allowRerun(), "an error and no second run", classify(err))
	if s.kind != libpq {
		s.note(classify(err))
	}
	s.racy = true
}

// deadlock has MySQL roll back one of two transactions, which then goes on.
func deadlock(s *side) {
	var wg, locked sync.WaitGroup
	locked.Add(2)
	for i := range 2 {
		wg.Go(func() {
			tx, commit, _, err := s.querier().begin(s.context())
			if err == nil {
				err = s.insert(s.context(), tx, 1000+i)
			}
			locked.Done()
			s.ok(err)
			locked.Wait()
			victim := tx.exec(s.context(), fmt.Sprint("delete from item where id = ", 1001-i)) != nil
			late, committed := s.insert(s.context(), tx, 1002+i), commit()
			s.require(!victim || late != nil && committed != nil || s.allowAfterDeadlock(), "errors after a deadlock", late, committed)
		})
	}
	wg.Wait()
	s.racy = true
}

type scanner func() error

func (s scanner) Scan(any) error { return s() }

func panicInValue(s *side) {
	value := valuer(func() (driver.Value, error) { panic(errUser) })
	q := s.querier()
	s.survive(pick(s,
		func() error { return q.exec(s.context(), s.sqlOf(insert), 1000, value) },
		func() error { return q.row(s.context(), s.sqlOf(read), 1000, value).Scan() },
		func() error {
			var dest sql.Scanner = scanner(func() error { panic(errUser) })
			if s.sql == nil {
				return q.row(s.context(), "select 1").Scan(dest)
			}
			// Closing these rows would hang, as it would inside Row.Scan.
			rows, err := s.sql.QueryContext(s.context(), "select 1")
			s.ok(err)
			rows.Next()
			return rows.Scan(dest)
		}))
}

func panicInHook(s *side) {
	hooks := []string{"ShouldPing", "PrepareConn", "ResetSession", "QueryStart", "QueryEnd", "AcquireStart"}
	if s.pgx == nil { // pgxpool dials on its own goroutine, where a panic ends the process
		hooks = append(hooks, "BeforeConnect", "AfterConnect")
	}
	hook := pick(s, hooks...)
	if s.kind != pgxStdlib && s.pgx == nil { // the only hook that these drivers have
		hook = "BeforeConnect"
	}
	if strings.HasSuffix(hook, "Connect") {
		s.sql.SetMaxIdleConns(0)
		s.settle()
	}
	ctx := context.WithValue(s.context(), trapKey{}, func(name string) error {
		if name == hook {
			panic(errUser)
		}
		return nil
	})
	s.note(hook)
	s.survive(func() error { return s.querier().exec(ctx, "select 1") })
}

// survive runs a call that may panic.
func (s *side) survive(call func() error) {
	func() {
		defer func() { s.note("panic:", recover()) }()
		s.note(call())
	}()
	if s.leader != nil && s.leader.leaked && len(s.transcript) == len(s.leader.transcript)-1 ||
		s.leader == nil && !eventually(200*time.Millisecond, func() bool { return s.busy() == 0 }) {
		if s.limit > 1 {
			s.note("next call:", s.querier().exec(s.context(), "select 1"))
		}
		s.allowFreeing()
	}
}
