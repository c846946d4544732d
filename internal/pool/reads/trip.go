package reads

import (
	"sync/atomic"
	"time"
)

// A measurement costs the server and the client a system call each, so they are this far apart.
const measureEvery = 20 * time.Millisecond

// roundTrip estimates the network's part in a read's time, which tells a slow
// statement from a distant server. Now and then the server is asked to answer
// BEGIN before it goes on, which delays nothing.
type roundTrip struct {
	estimate atomic.Int64 // a time.Duration
	due      atomic.Int64 // since the epoch
}

var epoch = time.Now()

func (t *roundTrip) get() time.Duration { return time.Duration(t.estimate.Load()) }

func (t *roundTrip) wanted(now time.Time) bool { return int64(now.Sub(epoch)) >= t.due.Load() }

// measured follows a fall at once and a rise slowly, since a late sample may be a busy machine's.
func (t *roundTrip) measured(sent time.Time) {
	sample := time.Since(sent)
	t.due.Store(int64(sent.Sub(epoch) + sample + measureEvery))
	if old := t.get(); old > 0 && sample > old {
		sample = old + (sample-old)/4
	}
	t.estimate.Store(int64(sample))
}
