package outbox_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/txntest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/outbox"
	"github.com/poolgate/poolgate/retry"
)

func TestSeveralRelaysKeepOrderAndShareTheWork(t *testing.T) {
	Each(t, append(Bounced[:1:1], Gated...), severalRelays, severalRelays)
}

func severalRelays[T any](t *testing.T, e *Env[T]) {
	const keys, each = 8, 40
	p := newPost(t, e.On(t, e.DSN, 8), outbox.Config{Concurrency: 2})
	var (
		busy    [keys]atomic.Bool
		carried [3]atomic.Int64
	)
	for i := range carried {
		p.start(t, func(_ context.Context, d outbox.Delivery) error {
			key := &busy[d.Key[0]-'a']
			if key.Swap(true) {
				t.Errorf("two deliveries of key %s at once", d.Key)
			}
			defer key.Store(false)
			carried[i].Add(1)
			time.Sleep(time.Millisecond)
			if d.Attempt < 3 && rand.IntN(10) == 0 {
				return errBroker
			}
			return nil
		})
	}
	var (
		writers sync.WaitGroup
		want    [keys][]string
	)
	for key := range keys {
		writers.Go(func() {
			for n := range each {
				want[key] = append(want[key], fmt.Sprintf("%c%d", 'a'+key, n))
				p.send(t, messages(want[key][n])...)
			}
		})
	}
	writers.Wait()
	p.await(t, 0, 0)
	for _, ids := range want {
		Equal(t, "deliveries", p.ids(ids[0][:1]), strings.Join(ids, " "))
	}
	for i := range carried {
		if carried[i].Load() == 0 {
			t.Errorf("relay %d did no work", i)
		}
	}
}

func TestRelayIsBatchWorkAndHoldsNoConnection(t *testing.T) {
	Each(t, Gated, holdsNothing, holdsNothing)
}

func holdsNothing[T any](t *testing.T, e *Env[T]) {
	e = e.On(t, e.DSN, 1)
	p := newPost(t, e, outbox.Config{Concurrency: 1})
	p.send(t, messages("a1", "a2")...)
	before := e.Gate.Stats().Classes[poolgate.Default].Admitted
	inside := make(chan struct{})
	stop := p.start(t, func(ctx context.Context, d outbox.Delivery) error {
		Equal(t, "connections in use", e.InUse(), 0)
		if d.ID == "a2" {
			close(inside)
			<-ctx.Done()
			return ctx.Err()
		}
		return e.ExecOnPool(ctx, "SELECT 1")
	})
	<-inside
	Equal(t, "leases outside Batch", e.Gate.Stats().Classes[poolgate.Default].Admitted, before)

	// A relay that stops records its work even while the gate drains, and leaves
	// the rest due at once with no attempt counted.
	Must(t, e.Gate.Update(func(c *poolgate.Config) { c.Draining = true }))
	stop()
	Equal(t, "rows", e.Server.Int(t, "SELECT count(*) FROM poolgate_outbox"), 1)
	Equal(t, "rows as new", e.Server.Int(t, e.Flavor.SQL("SELECT count(*) FROM poolgate_outbox WHERE attempts = 0 AND due_at <= {now}")), 1)
}

func TestFailureBacksOffWithoutHoldingUpOtherKeys(t *testing.T) {
	Each(t, PerServer, backsOff, backsOff)
}

func backsOff[T any](t *testing.T, e *Env[T]) {
	p := newPost(t, e, outbox.Config{BaseDelay: 100_000 * time.Hour, Timeout: 3 * time.Second})
	e.Server.Exec(t, "INSERT INTO poolgate_outbox (id, topic, msg_key, payload, created_at, due_at) "+
		"SELECT 'a', '', 'a', '', '2020-01-01', '2020-01-01' FROM "+e.Numbers(5000))
	p.send(t, messages("b1")...)
	var attempts atomic.Int64
	p.start(t, func(ctx context.Context, d outbox.Delivery) error {
		if d.Key == "a" {
			attempts.Add(1)
			<-ctx.Done() // a broker that hangs
		}
		return ctx.Err()
	})
	p.await(t, 5000, 0)
	testdb.Eventually(t, "the failure to be recorded", func() bool {
		return e.Server.Int(t, "SELECT count(*) FROM poolgate_outbox WHERE last_error IS NOT NULL") == 1
	})
	// Later rounds pay nothing for the rows that wait.
	testdb.Eventually(t, "the rows behind it to be parked", func() bool {
		return e.Server.Int(t, e.Flavor.SQL("SELECT count(*) FROM poolgate_outbox WHERE due_at <= {now}")) == 0
	})
	p.send(t, messages("b2")...)
	p.await(t, 5000, 0)
	Equal(t, "attempts at the failing key", attempts.Load(), 1)
}

func TestLapsedClaimPassesOnAndCannotBeSettled(t *testing.T) { Each(t, PerServer, lapsed, lapsed) }

func lapsed[T any](t *testing.T, e *Env[T]) {
	slow := newPost(t, e, outbox.Config{Concurrency: 1, Timeout: 200 * time.Millisecond})
	slow.send(t, messages("a1")...)
	stuck, wake := make(chan struct{}), make(chan struct{})
	var once sync.Once
	slow.start(t, func(_ context.Context, d outbox.Delivery) error {
		if d.Key == "b" {
			return nil
		}
		once.Do(func() { close(stuck) })
		<-wake // as in a process that was suspended
		return outbox.ErrUndeliverable
	})
	<-stuck

	next := newPost(t, e, outbox.Config{Concurrency: 1})
	next.start(t, func(context.Context, outbox.Delivery) error {
		close(wake)
		slow.send(t, messages("b1")...)
		testdb.Eventually(t, "the slow relay's next round", func() bool { return slow.ids("b") == "b1" })
		Equal(t, "dead letters", e.Server.Int(t, "SELECT count(*) FROM poolgate_outbox WHERE due_at IS NULL"), 0)
		return nil
	})
	next.await(t, 0, 0)
	Equal(t, "deliveries", next.ids("a"), "a1")
}

func TestMessageThatKillsItsRelaysBecomesADeadLetter(t *testing.T) {
	Each(t, PerServer, poison, poison)
}

func poison[T any](t *testing.T, e *Env[T]) {
	p := newPost(t, e, outbox.Config{MaxAttempts: 3})
	p.send(t, messages("a1")...)
	e.Server.Exec(t, "UPDATE poolgate_outbox SET attempts = 3, claim = 1") // three claims have lapsed
	p.start(t, nil)
	p.await(t, 0, 1)
	Equal(t, "deliveries", p.ids("a"), "")
}

func TestClaimWithALostCommitIsGivenBack(t *testing.T) {
	Each(t, append(Bounced[:1:1], Gated...), lostClaim, lostClaim)
}

func lostClaim[T any](t *testing.T, e *Env[T]) {
	p := newPost(t, e, outbox.Config{Timeout: time.Hour}) // no claim lapses
	p.send(t, messages("a1", "a2")...)
	dropped := e.Relay.DropReply(relay.Commit)
	p.start(t, func(_ context.Context, d outbox.Delivery) error {
		Equal(t, "attempt", d.Attempt, 1)
		if d.ID == "a2" {
			e.Relay.DropRequest(relay.Commit) // the record of these deliveries
		}
		return nil
	})
	<-dropped
	testdb.Eventually(t, "the outbox to empty", func() bool { return e.Server.Int(t, "SELECT count(*) FROM poolgate_outbox") == 0 })
	Equal(t, "deliveries", p.ids("a"), "a1 a2")
}

func TestStoppingRelayDoesNotDenyARecordThatMayHaveCommitted(t *testing.T) {
	Each(t, PerServer, lostRecord, lostRecord)
}

func lostRecord[T any](t *testing.T, e *Env[T]) {
	p := newPost(t, e.On(t, e.RelayDSN, 1), outbox.Config{Concurrency: 1})
	p.send(t, messages("a1")...)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	err := p.Outbox.Relay(ctx, func(context.Context, outbox.Delivery) error {
		e.Relay.DropReply(relay.Commit)
		e.Relay.Refuse(true)
		stop()
		return nil
	})
	Is(t, err, retry.ErrOutcomeUnknown)
	Equal(t, "messages left", e.Server.Int(t, "SELECT count(*) FROM poolgate_outbox"), 0)
}

func TestBusyRelayFindsALateCommit(t *testing.T) { Each(t, PerServer, lateCommit, lateCommit) }

func lateCommit[T any](t *testing.T, e *Env[T]) {
	// Rows come from outside and the relay never polls, so only its own work wakes it.
	p := newPost(t, e, outbox.Config{PollEvery: time.Hour})
	add := func(key, due string) {
		e.Server.Exec(t, e.Flavor.SQL("INSERT INTO poolgate_outbox (id, topic, msg_key, payload, created_at, due_at) VALUES ('id', '', '"+key+"', '', {now}, "+due+")"))
	}
	add("a", "{now}")
	var deliveries atomic.Int64
	p.start(t, func(_ context.Context, d outbox.Delivery) error {
		if d.Key == "a" && p.ids("late") == "" {
			add("a", "{now}") // there is always more ahead
		}
		if deliveries.Add(1) == 3 {
			add("late", "'2020-01-01'")
		}
		return nil
	})
	testdb.Eventually(t, "the late message", func() bool { return p.ids("late") == "id" })
}
