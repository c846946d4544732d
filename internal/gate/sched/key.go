package sched

import (
	"cmp"
	"maps"
	"math"
	"slices"
)

// key exists only while some ticket has passed it or waits for it.
type key struct {
	limit  int
	passed int // tickets beyond it, running or waiting in a lane
	queue  list
}

// passKeys takes t through its keys, and reports false if it must wait for one.
func (s *Scheduler) passKeys(t *Ticket) bool {
	for i := range t.Keys {
		want := &t.Keys[i]
		if want.Limit <= 0 || t.keys[i] != nil || s.passive {
			continue
		}
		k := s.keys[i][want.Name]
		if k == nil {
			if s.keys[i] == nil {
				s.keys[i] = map[string]*key{}
			}
			k = &key{}
			s.keys[i][want.Name] = k
		}
		k.limit = want.Limit
		if k.passed >= k.limit {
			t.behind = k
			k.queue.push(inQueue, t)
			return false
		}
		k.passed++
		t.keys[i] = k
	}
	return true
}

// leaveKeys gives up the keys that t has passed, to those who wait for them.
func (s *Scheduler) leaveKeys(now Time, t *Ticket) {
	for i, k := range t.keys {
		if k == nil {
			continue
		}
		t.keys[i] = nil
		k.passed--
		s.reopen(now, k, i)
		if k.passed == 0 {
			delete(s.keys[i], t.Keys[i].Name)
		}
	}
}

// reviseKeys applies new limits to the first keys. While passive, no key has one.
func (s *Scheduler) reviseKeys(now Time, first map[string]int) {
	for i, keys := range s.keys {
		for _, name := range slices.Sorted(maps.Keys(keys)) {
			k := keys[name]
			if s.passive {
				k.limit = math.MaxInt32
			} else if i == 0 {
				k.limit = cmp.Or(first[name], math.MaxInt32)
			}
			s.reopen(now, k, i)
		}
	}
}

func (s *Scheduler) reopen(now Time, k *key, position int) {
	for k.passed < k.limit && k.queue.len > 0 {
		s.letPass(now, k, position)
	}
}

func (s *Scheduler) letPass(now Time, k *key, position int) {
	t := k.queue.head
	if s.tight(now, t) && !s.doomed(now, t) {
		t = k.queue.tail
	}
	// The best class goes first, lest a key hide it behind a lower one.
	for _, c := range s.classes {
		if w := c.waiters.head; c.Priority > t.Class.Priority && w != nil && w.behind == k {
			t = w
		}
	}
	k.queue.remove(inQueue, t)
	k.passed++
	t.behind, t.keys[position] = nil, k
	if s.passKeys(t) {
		t.wantedLane().add(t)
	}
}
