// Package storetest checks that a [fleet.Store] keeps the promises that the
// fleet's safety rests on.
package storetest

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate/fleet"
)

// Run runs the conformance suite on an empty store, in parallel subtests.
func Run(t *testing.T, store fleet.Store) {
	for name, check := range map[string]func(*checker){
		"ReadsSeeWrites":       readsSeeWrites,
		"TextStaysExact":       textStaysExact,
		"ListTakesAPrefix":     listTakesAPrefix,
		"ManyRecordsAtOnce":    manyRecordsAtOnce,
		"SwapComparesValues":   swapComparesValues,
		"SwapHasOneWinner":     swapHasOneWinner,
		"RecordsExpire":        recordsExpire,
		"EndedContextIsObeyed": endedContextIsObeyed,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			check(&checker{t, ctx, store, name + "/"})
		})
	}
}

// checker keeps each subtest under a prefix of its own.
type checker struct {
	*testing.T
	ctx    context.Context
	store  fleet.Store
	prefix string
}

func (c *checker) must(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c *checker) record(key, value string) fleet.Record {
	return fleet.Record{Key: c.prefix + key, Value: value}
}

func (c *checker) put(records ...fleet.Record) {
	c.Helper()
	c.must(c.store.Put(c.ctx, records...))
}

func (c *checker) get(keys ...string) []fleet.Record {
	c.Helper()
	records, err := c.store.Get(c.ctx, keys...)
	c.must(err)
	return records
}

func (c *checker) list(prefix string) []fleet.Record {
	c.Helper()
	records, err := c.store.List(c.ctx, c.prefix+prefix)
	c.must(err)
	return records
}

func (c *checker) expect(got []fleet.Record, want ...fleet.Record) {
	c.Helper()
	byKey := func(a, b fleet.Record) int { return cmp.Compare(a.Key, b.Key) }
	if !slices.Equal(slices.SortedFunc(slices.Values(got), byKey), slices.SortedFunc(slices.Values(want), byKey)) {
		c.Fatalf("got %d records, %.200v; want %d, %.200v", len(got), got, len(want), want)
	}
}

func readsSeeWrites(c *checker) {
	a, b, newA := c.record("a", "1"), c.record("b", "2"), c.record("a", "3")
	c.expect(c.get(a.Key))
	c.put(a, b)
	c.expect(c.get(a.Key, b.Key, c.prefix+"absent"), a, b)
	c.put(newA)
	c.must(c.store.Delete(c.ctx, b.Key, c.prefix+"absent"))
	c.expect(c.list(""), newA)

	c.put()
	c.must(c.store.Delete(c.ctx))
	c.expect(c.get())
}

func textStaysExact(c *checker) {
	records := []fleet.Record{
		c.record("key", `{"a":"it's \\ ? $1 {now} %s"}`), c.record("KEY", "naïve 🔑 "), c.record("key ", "\n"),
		c.record(strings.Repeat("k", 255-len(c.prefix)), strings.Repeat("v", 100_000)),
	}
	c.put(records...)
	c.expect(c.list(""), records...)
	c.expect(c.get(records[0].Key), records[0])
}

func listTakesAPrefix(c *checker) {
	inside := []fleet.Record{c.record("a_/", "1"), c.record("a_/x", "2"), c.record("a_/~/y", "3")}
	c.put(inside...)
	c.put(c.record("a_", "4"), c.record("ab/x", "5"), c.record("A_/x", "6"), c.record("a_0", "7"))
	c.expect(c.list("a_/"), inside...)
	c.expect(c.list("%"))
}

func manyRecordsAtOnce(c *checker) {
	var records []fleet.Record
	var keys []string
	for i := range 400 {
		records = append(records, c.record(strconv.Itoa(i), fmt.Sprint("value ", i)))
		keys = append(keys, records[i].Key)
	}
	c.put(records...)
	c.expect(c.list(""), records...)
	c.expect(c.get(keys...), records...)
	c.must(c.store.Delete(c.ctx, keys...))
	c.expect(c.list(""))
}

func swapComparesValues(c *checker) {
	for _, step := range []struct {
		old, value string
		wins       bool
	}{
		{"a", "b", false}, {"", "a", true}, {"", "b", false}, {"A", "b", false}, {"a ", "b", false}, {"a", "b", true}, {"a", "c", false},
	} {
		won, err := c.store.Swap(c.ctx, c.prefix+"head", step.old, step.value)
		if c.must(err); won != step.wins {
			c.Fatalf("Swap(%q, %q) = %v; want %v", step.old, step.value, won, step.wins)
		}
	}
	c.expect(c.list(""), c.record("head", "b"))
}

func swapHasOneWinner(c *checker) {
	key, old := c.prefix+"head", ""
	for round := range 10 {
		var winners atomic.Int32
		var racers sync.WaitGroup
		for racer := range 6 {
			racers.Go(func() {
				// A store may fail a loser, as in a deadlock.
				if won, err := c.store.Swap(c.ctx, key, old, fmt.Sprint(round, "/", racer)); won && err == nil {
					winners.Add(1)
				}
			})
		}
		if racers.Wait(); winners.Load() != 1 {
			c.Fatalf("round %d had %d winners", round, winners.Load())
		}
		old = c.get(key)[0].Value
	}
}

func recordsExpire(c *checker) {
	brief, long, kept := c.record("brief", "1"), c.record("long", "2"), c.record("kept", "3")
	brief.TTL, long.TTL, kept.TTL = 300*time.Millisecond, time.Hour, 300*time.Millisecond
	c.put(kept, long)
	kept.TTL = 0
	c.put(kept, brief)
	for len(c.get(brief.Key)) > 0 {
		time.Sleep(50 * time.Millisecond)
	}
	c.expect(c.get(kept.Key), kept)
	if left := c.list("long"); len(left) != 1 || left[0].TTL > time.Hour || left[0].TTL < 58*time.Minute {
		c.Fatalf("got %v; want one record with just under an hour left", left)
	}
	c.expect(c.list("brief"))
}

func endedContextIsObeyed(c *checker) {
	ctx, cancel := context.WithCancel(c.ctx)
	cancel()
	_, getErr := c.store.Get(ctx, c.prefix)
	_, listErr := c.store.List(ctx, c.prefix)
	_, swapErr := c.store.Swap(ctx, c.prefix, "", "1")
	errs := []error{getErr, listErr, swapErr, c.store.Put(ctx, c.record("a", "1")), c.store.Delete(ctx, c.prefix)}
	if slices.Contains(errs, nil) {
		c.Fatalf("Get, List, Swap, Put and Delete returned %v; want five errors", errs)
	}
}
