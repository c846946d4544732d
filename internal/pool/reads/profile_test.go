package reads

import (
	"testing"
	"time"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestStatementComesBackAfterGoodRuns(t *testing.T) {
	var ps profiles
	ps.of("select pg_sleep(0.1)").ranAlone(100*time.Millisecond, 0)
	p := ps.of("select pg_sleep(0)")
	for range provedRuns {
		Equal(t, "may ride while it owes runs", p.mayRide(), false)
		p.ranAlone(time.Millisecond, 100)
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
		if p.ranAlone(took, 100); p.mayRide() {
			t.Fatalf("it may ride after %d runs", i+1)
		}
	}
}
