package conns

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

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
