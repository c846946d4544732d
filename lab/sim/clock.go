package sim

import (
	"container/heap"
	"time"
)

// clock runs events in order of time, and of scheduling at the same time.
type clock struct {
	now    time.Duration
	events events
	serial int
}

type event struct {
	at     time.Duration
	serial int
	run    func()
}

func (c *clock) at(t time.Duration, run func()) {
	c.serial++
	heap.Push(&c.events, event{max(t, c.now), c.serial, run})
}

func (c *clock) after(d time.Duration, run func()) { c.at(c.now+d, run) }

func (c *clock) runUntil(end time.Duration) {
	for len(c.events) > 0 && c.events[0].at <= end {
		e := c.events[0]
		heap.Pop(&c.events)
		c.now = e.at
		e.run()
	}
}

type events []event

func (e *events) Len() int      { return len(*e) }
func (e *events) Swap(i, j int) { (*e)[i], (*e)[j] = (*e)[j], (*e)[i] }

func (e *events) Less(i, j int) bool {
	a, b := &(*e)[i], &(*e)[j]
	return a.at < b.at || a.at == b.at && a.serial < b.serial
}

func (e *events) Push(x any) {
	if ev, ok := x.(event); ok {
		*e = append(*e, ev)
	}
}

func (e *events) Pop() any {
	*e = (*e)[:len(*e)-1]
	return nil
}
