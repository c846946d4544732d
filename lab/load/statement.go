package load

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/poolgate/poolgate/lab/scenario"
)

// Statement is one statement of a request.
type Statement struct {
	Stream         *scenario.Stream
	Site, Instance int
	// NameCaller has the gate name the call site after whoever called [Pool.Query].
	// That then holds for the rest of the process, so benchmarks leave it unset.
	NameCaller bool

	sql string
	// args holds at most one int64 or float64, as the drivers take it.
	args                    []any
	exec, inTx, acquireOnly bool
}

// Check says why the scenario cannot run on the database, or returns nil.
func (db *Database) Check(s scenario.Scenario) error {
	if s.Freeze.Length() > 0 && s.Lock.Length() > 0 {
		return fmt.Errorf("%s has both a freeze and a lock; want at most one", s.Name)
	}
	for _, st := range s.Streams {
		keyed := st.Key != scenario.NoKey
		switch need := st.Site + max(st.Sites, 1); {
		case need > LookupSite:
			return fmt.Errorf("stream %s needs %d call sites; the generator has %d", st.Name, need, LookupSite)
		case keyed && (st.Spread != scenario.Fixed || len(st.Hold) != 1 || readsItems(st)):
			return fmt.Errorf("stream %s has a key, so it needs one fixed hold for the server to derive from it", st.Name)
		case db.Kind == SQLite && (st.Work == scenario.Locked || keyed && st.Work == scenario.HotRow):
			return fmt.Errorf("%s needs PostgreSQL or MySQL, since SQLite cannot lock one table or row", s.Name)
		}
	}
	return db.checkDistance(s)
}

func readsItems(st scenario.Stream) bool {
	return st.Work == scenario.CPU || st.Work == scenario.PointRead
}

// text returns a stream's SQL. An inline key is left as {key}.
func (db *Database) text(s scenario.Scenario, st *scenario.Stream) string {
	q := db.queries
	text, key, hold := q.sleep, q.param, q.param
	switch {
	case st.Work == scenario.HotRow:
		text = q.hotRow
	case st.Work == scenario.CPU:
		text = q.cpu
	case st.Work == scenario.PointRead:
		text = q.pointRead
	case st.Work == scenario.Locked || s.Freeze.Length() > 0:
		text = q.lockable
	}
	switch {
	case st.Key == scenario.NoKey:
		key = "0"
	case st.Inline:
		key = "{key}"
	}
	if st.Key != scenario.NoKey {
		hold = holdByKey(s, st, key)
	}
	// The alias makes texts differ in more than a literal.
	return strings.NewReplacer("{hold}", hold, "{key}", key, "{arg}", q.param, "{alias}", "q"+strings.Repeat("x", st.SQL)).Replace(text)
}

// holdByKey returns an expression for the hold that all streams with st's text
// share, so that only the key tells them apart.
func holdByKey(s scenario.Scenario, st *scenario.Stream, key string) string {
	seconds := map[scenario.Key]float64{scenario.AnyKey: st.Hold[0].Value.Seconds(), scenario.OneKey: st.Hold[0].Value.Seconds()}
	for _, other := range s.Streams {
		if other.Work == st.Work && other.SQL == st.SQL && other.Key != scenario.NoKey {
			seconds[other.Key] = other.Hold[0].Value.Seconds()
		}
	}
	usual, hot := seconds[scenario.AnyKey], seconds[scenario.OneKey]
	if st.Work == scenario.HotRow {
		if key = "id"; usual == hot {
			return fmt.Sprintf("%f", usual)
		}
	}
	return fmt.Sprintf("case when %s > %d then %f else %f end", key, scenario.Keys, hot, usual)
}

// statement returns a request's next statement, given its stream's text.
func statement(st *scenario.Stream, text string, r scenario.Request, hold time.Duration) Statement {
	s := Statement{
		Stream: st, Site: r.Site, Instance: r.Instance, sql: text,
		exec: st.Work == scenario.HotRow || st.Work == scenario.PointRead, inTx: st.InTx, acquireOnly: st.AcquireOnly,
	}
	switch {
	case st.Work == scenario.CPU:
		s.args = []any{int64(hashedItems)}
	case st.Work == scenario.PointRead:
		s.args = []any{int64(r.Dice % itemCount)}
	case st.Key == scenario.NoKey:
		s.args = []any{hold.Seconds()}
	case st.Inline:
		s.sql = strings.ReplaceAll(text, "{key}", strconv.Itoa(r.Key))
	default:
		s.args = []any{int64(r.Key)}
	}
	return s
}
