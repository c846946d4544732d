package differential

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/lib/pq"
	"modernc.org/sqlite"

	"github.com/poolgate/poolgate"
)

// A point is what happened up to a moment at which the pool is quiet.
type point struct {
	step     string
	results  []string // what the calls returned
	effects  []string // hook calls and newly committed rows
	sessions int
	shuffled bool // see side.shuffled
}

func (p point) lines() []string {
	return slices.Concat(p.results, p.effects, []string{fmt.Sprint(p.sessions, " sessions")})
}

// note adds a result to the transcript.
func (s *side) note(values ...any) {
	for i, v := range values {
		if err, ok := v.(error); ok {
			values[i] = describe(err)
		}
	}
	s.results = append(s.results, strings.TrimSpace(fmt.Sprintln(values...)))
}

// session names a session by the order of first sight.
func (s *side) session(id string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Contains(s.seen, id) {
		s.seen = append(s.seen, id)
	}
	if s.shuffled {
		return "a session"
	}
	return fmt.Sprint("session ", slices.Index(s.seen, id)+1)
}

var sentinels = []error{
	context.Canceled, context.DeadlineExceeded, errUser, poolgate.ErrOverloaded,
	driver.ErrBadConn, sql.ErrConnDone, sql.ErrTxDone, sql.ErrNoRows, mysql.ErrInvalidConn,
	pgx.ErrTxClosed, pgx.ErrTxCommitRollback, pgconn.ErrConnClosed,
}

// classify lists what errors.Is and errors.As find in err.
func classify(err error) string {
	var found []string
	for _, target := range sentinels {
		if errors.Is(err, target) {
			found = append(found, target.Error())
		}
	}
	if e, ok := errors.AsType[*pgconn.PgError](err); ok {
		found = append(found, "PgError "+e.Code)
	}
	if _, ok := errors.AsType[*pgconn.ConnectError](err); ok {
		found = append(found, "ConnectError")
	}
	if e, ok := errors.AsType[*pq.Error](err); ok {
		found = append(found, "pq.Error "+string(e.Code))
	}
	if e, ok := errors.AsType[*mysql.MySQLError](err); ok {
		found = append(found, fmt.Sprint("MySQLError ", e.Number))
	}
	if e, ok := errors.AsType[*sqlite.Error](err); ok {
		found = append(found, fmt.Sprint("sqlite.Error ", e.Code()))
	}
	return fmt.Sprintf("error=%t [%s]", err != nil, strings.Join(found, ", "))
}

// unstable matches ports and addresses in memory.
var unstable = regexp.MustCompile(`:\d{4,5}\b|0x[0-9a-f]{6,}`)

func describe(err error) string {
	return fmt.Sprintf("%s %q retry=%t", classify(err), unstable.ReplaceAllString(err.Error(), "_"), pgconn.SafeToRetry(err))
}

// observe returns the point that the pool has reached, and the committed rows.
func (s *side) observe() (p point, rows []string) {
	s.mu.Lock()
	p = point{step: s.step, results: s.results, effects: slices.Concat(s.hookCalls, slices.Sorted(slices.Values(s.lateCalls)))}
	s.mu.Unlock()
	if s.unordered {
		slices.Sort(p.effects)
	}
	for _, r := range s.db.table("select id, coalesce(v, 'null'), session from item order by id") {
		if rows = append(rows, r[0]); !slices.Contains(s.committed, r[0]) {
			p.effects = append(p.effects, fmt.Sprintf("committed %s=%q by %s", r[0], r[1], s.session(r[2])))
		}
	}
	p.sessions = s.db.sessions()
	return p, rows
}

// settle waits until the pool is quiet, and adds a point to the transcript. The
// first pool shows that by its own counters. The second has to reach the point
// that the first one did.
func (s *side) settle() {
	var (
		p    point
		rows []string
	)
	s.awaitReturns()
	if s.leader == nil {
		s.await("the server to agree with the pool", func() bool {
			quiet := !s.db.stalling() && s.db.sessions() == s.connections() && s.busy() <= s.held()
			p, rows = s.observe()
			return quiet && p.sessions == s.connections()
		})
		p.shuffled = s.pgx != nil && s.hungUp.Load()
	} else {
		want := s.expected()
		s.compare(s.results, want.results)
		s.endBeforeRefill(want)
		eventually(*patience, func() bool {
			p, rows = s.observe()
			p.sessions -= s.spare()
			return slices.EqualFunc(p.lines(), want.lines(), same)
		})
		s.compare(p.lines(), want.lines())
		s.await("abandoned statements to stop", func() bool { return !s.db.stalling() })
		p.shuffled = want.shuffled
	}
	s.record(p)
	s.endBeforeRefill(p)
	s.committed = rows
}

// endBeforeRefill ends a program whose pgxpool has a minimum and has lost a
// session. A timer replaces that session, during whichever step is then running.
func (s *side) endBeforeRefill(p point) {
	if s.minConns > 0 && p.shuffled {
		runtime.Goexit()
	}
}

// settleResults is settle for a step whose other effects are a race.
func (s *side) settleResults() {
	if s.leader != nil {
		s.compare(s.results, s.expected().results)
	}
	s.record(point{step: s.step, results: s.results, shuffled: s.pgx != nil})
}

func (s *side) record(p point) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.transcript = append(s.transcript, p)
	s.results, s.hookCalls, s.lateCalls, s.unordered = nil, nil, nil, false
	s.shuffled = p.shuffled
}

func (s *side) expected() point {
	if n := len(s.transcript); n < len(s.leader.transcript) {
		return s.leader.transcript[n]
	}
	return point{results: []string{"the end"}}
}

func same(a, b string) bool {
	if a == b {
		return true
	}
	known := regexp.MustCompile(*ignore)
	return known.ReplaceAllString(a, "") == known.ReplaceAllString(b, "")
}

func (s *side) compare(got, want []string) {
	for i := range max(len(got), len(want)) {
		line := func(lines []string) string { return strings.Join(lines[min(i, len(lines)):min(i+1, len(lines))], "") }
		if !same(line(got), line(want)) {
			s.ending = fmt.Sprintf("  first pool:\n\t%s\n  second pool:\n\t%s", strings.Join(want, "\n\t"), strings.Join(got, "\n\t"))
			s.fail(failure{got: line(got), want: line(want)})
		}
	}
}

// fail ends the calling goroutine, and the program with it.
func (s *side) fail(f failure) {
	s.setFailure(f)
	runtime.Goexit()
}

func (s *side) setFailure(f failure) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f.step = s.step; s.failure == nil {
		s.failure = &f
	}
}

// require checks an invariant.
func (s *side) require(ok bool, want string, got ...any) {
	if !ok {
		s.fail(failure{got: strings.TrimSpace(fmt.Sprintln(got...)), want: want, certain: true})
	}
}

func (s *side) await(what string, cond func() bool) {
	if !eventually(*patience, cond) {
		s.fail(failure{got: "a wait in vain", want: what})
	}
}

func (s *side) awaitReturns() {
	s.await("every lease to end", func() bool { return s.busy() <= s.held() })
}

func eventually(limit time.Duration, cond func() bool) bool {
	start := time.Now()
	for late := false; !cond(); late = time.Since(start) > limit {
		if late {
			return false
		}
		time.Sleep(500*time.Microsecond + time.Since(start)/4)
	}
	return true
}

// report gives the transcript up to the failure.
func (s *side) report() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	var b strings.Builder
	fmt.Fprintf(&b, "%+v gated:%t\n", s.settings, s.gate != nil)
	for _, p := range s.transcript {
		fmt.Fprintf(&b, "%s -> %.120s (%d sessions)\n", p.step, strings.Join(p.results, "; "), p.sessions)
	}
	fmt.Fprintf(&b, "%s\n  got:  %s\n  want: %s\n%s", s.failure.step, s.failure.got, s.failure.want, s.ending)
	return b.String()
}
