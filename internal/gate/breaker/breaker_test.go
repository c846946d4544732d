package breaker

import (
	"math"
	"slices"
	"testing"
	"time"
)

var start = time.Unix(1000, 0)

func half() *Breaker {
	return New(Config{Trip: 3, Base: 100 * time.Millisecond, Max: time.Second, Settle: 2 * time.Second, Rand: func() float64 { return 0.5 }})
}

func want(t *testing.T, b *Breaker, now time.Time, state State, allowed int) {
	t.Helper()
	if b.State(now) != state || b.Allowed(now) != allowed {
		t.Fatalf("state %d allows %d; want state %d and %d", b.State(now), b.Allowed(now), state, allowed)
	}
}

func TestPausesDoubleUpToTheCeiling(t *testing.T) {
	b := half()
	var pauses []int64
	for range 2000 {
		b.Fail(start, b.Round())
		pauses = append(pauses, b.RetryAt().Sub(start).Milliseconds())
	}
	if !slices.Equal(pauses[:6], []int64{50, 100, 200, 400, 500, 500}) || pauses[1999] != 500 {
		t.Errorf("pauses %v ... %d", pauses[:6], pauses[1999])
	}
	want(t, b, start, Open, 0)
	want(t, b, b.RetryAt(), Open, 1)
}

func TestAttemptsThatFailTogetherCountOnce(t *testing.T) {
	b := half()
	round := b.Round()
	for range 16 {
		b.Fail(start, round)
	}
	want(t, b, b.RetryAt(), Closed, 1)
	b.Succeed(start)
	want(t, b, start, Closed, math.MaxInt)
}

func TestReturnIsGradual(t *testing.T) {
	b := half()
	b.Open(start, b.Round())
	want(t, b, start, Open, 0)
	for n := range 3 {
		b.Succeed(start)
		want(t, b, start, HalfOpen, n+2)
	}
	want(t, b, start.Add(2*time.Second), Closed, math.MaxInt)
	b.Fail(start, b.Round())
	want(t, b, start, Open, 0)
}
