package httpgate_test

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/httpgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// A beacon or a webhook hangs up whether or not there is a queue, and its write is still wanted.
func TestClientsThatNeverWaitForAnAnswerAreNotRefused(t *testing.T) {
	for name, tc := range map[string]struct{ patience, hold time.Duration }{
		"at once":                    {time.Microsecond, 20 * ms},
		"soon":                       {15 * ms, 5 * ms},
		"before any answer can come": {200 * ms, 600 * ms},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newService(t, httpgate.Config{}, tc.hold)
			senders, capacity := clients{entries, 0, tc.patience}, serviceConns/(tc.hold+loginHold).Seconds()
			var all sync.WaitGroup
			for range 3 {
				s.offer(&all, senders, capacity/4, time.Second)
				s.offer(&all, senders, 2*capacity, 500*ms)
				all.Wait()
			}
			Equal(t, "refused, of clients that hang up "+name, s.gate.Stats().Refused[poolgate.ReasonDeadline], 0)
		})
	}
}

func TestClientsThatWaitForSlowAnswersOutvoteThoseThatLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newService(t, httpgate.Config{}, 200*ms)
		var all sync.WaitGroup
		s.offer(&all, clients{entries, 0, 230 * ms}, 150, time.Second)
		all.Wait()
		patient := clients{entries, time.Minute, time.Minute}
		s.offer(&all, patient, 10, time.Minute) // no queue
		burst := s.offer(&all, patient, 300, 200*ms)
		all.Wait()
		burst.allOnTime(t, "in a burst")
	})
}

func TestRefusalsDoNotKeepAWrongPatienceAlive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newService(t, httpgate.Config{}, 40*ms)
		var all sync.WaitGroup
		s.offer(&all, clients{entries, 0, 200 * ms}, 600, time.Second)
		var burst *tally
		for range 4 {
			time.Sleep(20 * time.Second)
			burst = s.offer(&all, clients{entries, time.Minute, time.Minute}, 400, 500*ms)
		}
		all.Wait()
		burst.allOnTime(t, "in the last burst")
	})
}
