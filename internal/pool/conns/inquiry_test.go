package conns

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/activity"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestInquiriesSlowDownWhileLeasesStayStuck(t *testing.T) {
	var q inquiries
	expect.Equal(t, "due at one sighting", q.due(time.Hour), false)
	asked := 0
	for now := time.Hour + tick; now < time.Hour+10*time.Minute; now += tick {
		if q.due(now) {
			asked++
			q.asking.Store(false)
		}
	}
	if asked < 30 || asked > 42 {
		t.Errorf("asked %d times in ten minutes; want one in 16 to 20 s, after a few sooner", asked)
	}
}

func TestInquiriesSlowDownWhenLeasesAreStuckOnAndOff(t *testing.T) {
	var q inquiries
	asked := 0
	for now := time.Hour; now < time.Hour+10*time.Minute; now += tick {
		if now%(3*time.Second) < 500*time.Millisecond && q.due(now) {
			asked++
			q.asking.Store(false)
		}
	}
	if asked < 25 || asked > 42 {
		t.Errorf("asked %d times in ten minutes; want about one in 20 s", asked)
	}
	q.due(2 * time.Hour)
	expect.Equal(t, "due at the second sighting of new trouble", q.due(2*time.Hour+tick), true)
}

func TestOnlyTheStartOfALongStatementIsKept(t *testing.T) {
	var c Conn
	c.Sending(nil, strings.Repeat("x", 1<<20))
	expect.Equal(t, "bytes", len(c.statementOf(nil)), longestKept)
}

func TestQuestionsGiveWayToKills(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var way rightOfWay
		ctx, end, err := way.beginQuestion(t.Context())
		expect.Must(t, err)
		began, endKill := time.Now(), way.beginKill()
		<-ctx.Done()
		expect.Is(t, context.Cause(ctx), errGaveWay)
		expect.Equal(t, "the kill's wait", time.Since(began), killPatience)
		end()

		time.AfterFunc(time.Second, endKill)
		ctx, end, err = way.beginQuestion(t.Context())
		expect.Must(t, err)
		defer end()
		expect.Equal(t, "the next question waited for the kill", time.Since(began) >= time.Second, true)
		time.Sleep(time.Second)
		expect.Must(t, ctx.Err())
	})
}

// hanging is a database that answers no query.
type hanging struct {
	driver.Connector
	driver.Conn
}

func (h hanging) Connect(context.Context) (driver.Conn, error) { return h, nil }
func (hanging) Close() error                                   { return nil }
func (hanging) QueryContext(ctx context.Context, _ string, _ []driver.NamedValue) (driver.Rows, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestASlowQuestionGivesWayToAFleetsRound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &control{db: sql.OpenDB(hanging{})}
		defer c.db.Close()
		c.db.SetMaxOpenConns(1)
		asked := make(chan error, 1)
		go func() {
			_, err := c.ask(t.Context(), "", "select")
			asked <- err
		}()
		time.Sleep(4*queuePatience + time.Millisecond)
		expect.Equal(t, "questions ended while nobody waited", len(asked), 0)
		round, cancel := context.WithTimeout(t.Context(), queuePatience)
		defer cancel()
		expect.Must(t, c.db.PingContext(round))
		expect.Is(t, <-asked, errGaveWay)
	})
}

func TestAMySQLProxyHasNoLimitToLearn(t *testing.T) {
	for id, want := range map[uint64]bool{0: true, 7: false} {
		g := expect.Got(poolgate.New(poolgate.Config{MaxConns: 1}))
		c := &Conn{pool: &Pool{shared: &shared{gate: g}}}
		c.Attach(nil, Traits{Dialect: &dialect.Dialect{Database: dialect.MySQL}, ID: id})
		expect.Equal(t, "behind a proxy", stateOf(g).sawPooler.Load(), want)
		g.Close()
	}
}

func TestAnIDAloneIdentifiesNoSession(t *testing.T) {
	p := &Pool{}
	p.policy.Store(&policy{})
	c := &Conn{pool: p, traits: Traits{Dialect: dialect.Pgx}, backend: gate.Backend{ID: 7, ClientAddr: "10.0.0.1:5"}, dialed: time.Minute, born: time.Minute}
	for session, want := range map[*activity.Session]bool{
		{Client: "10.0.0.1:5"}:                       true,
		{Client: "nat:9", Age: 9 * time.Minute}:      true,
		{Client: "10.0.0.2:5", Age: 5 * time.Minute}: false,
		{Client: "10.0.0.2:5", Age: time.Hour}:       false,
		{}:                                           false,
	} {
		look := survey{byID: map[uint64]*activity.Session{7: session}, began: 10 * time.Minute, ended: 10 * time.Minute}
		if got := look.sessionOf(c) != nil; got != want {
			t.Errorf("%+v: got %v, want %v", session, got, want)
		}
	}
}
