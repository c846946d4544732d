package reads

import (
	"testing"
	"time"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestStatementComesBackAfterGoodRuns(t *testing.T) {
	var ps profiles
	ps.of("select pg_sleep(0.1)").ranAlone(100*time.Millisecond, false)
	p := ps.of("select pg_sleep(0)")
	for range provedRuns {
		Equal(t, "may ride while it owes runs", p.mayRide(), false)
		p.ranAlone(time.Millisecond, false)
	}
	Equal(t, "may ride afterwards", p.mayRide(), true)
	Equal(t, "another statement may ride", ps.of("select n from items").mayRide(), true)
}

func TestStatementThatIsSlowOnceInAHundredStaysOut(t *testing.T) {
	p := new(profiles).of("select n from items where id = $1")
	for i := range 10_000 {
		took := 100 * time.Microsecond
		if i%100 == 0 {
			took = 100 * time.Millisecond
		}
		if p.ranAlone(took, false); p.mayRide() {
			t.Fatalf("it may ride after %d runs", i+1)
		}
	}
}

func TestRunThatHasNotEndedCountsAsSlow(t *testing.T) {
	p := new(profiles).of("select n from locked")
	watched := p.watch(time.Now())
	time.Sleep(2 * slowAfter)
	Equal(t, "overdue", p.overdue(0), true)
	Equal(t, "overdue on a distant server", p.overdue(time.Hour), false)
	p.ranAlone(0, watched)
	Equal(t, "overdue once it has ended", p.overdue(0), false)
}
