package outbox_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/e2e/txntest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/outbox"
	"github.com/poolgate/poolgate/retry"
)

var errBroker = errors.New("the broker is down")

// post is an outbox with quick timings, and a record of what it delivered.
type post[T any] struct {
	*Env[T]
	*outbox.Outbox[T]

	mu        sync.Mutex
	delivered []outbox.Delivery
}

func newPost[T any](t *testing.T, e *Env[T], cfg outbox.Config) *post[T] {
	cfg.PollEvery = cmp.Or(cfg.PollEvery, 10*time.Millisecond)
	cfg.BaseDelay = cmp.Or(cfg.BaseDelay, time.Millisecond)
	cfg.Logger = Quiet
	box, err := outbox.New(e.DB, cfg)
	Must(t, err)
	Must(t, box.Migrate(t.Context()))
	return &post[T]{Env: e, Outbox: box}
}

func (p *post[T]) send(t *testing.T, messages ...outbox.Message) {
	t.Helper()
	OK(t, p.DB.Tx(t.Context(), func(ctx context.Context, tx T) error { return p.Add(ctx, tx, messages...) }))
}

// messages makes one for each id, whose first letter is its key.
func messages(ids ...string) (list []outbox.Message) {
	for _, id := range ids {
		list = append(list, outbox.Message{ID: id, Key: id[:1]})
	}
	return list
}

// start runs a relay until stop or the test's end, and records what deliver accepts.
func (p *post[T]) start(t *testing.T, deliver func(context.Context, outbox.Delivery) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() {
		done <- p.Outbox.Relay(ctx, func(ctx context.Context, d outbox.Delivery) error {
			if deliver != nil {
				if err := deliver(ctx, d); err != nil {
					return err
				}
			}
			p.mu.Lock()
			defer p.mu.Unlock()
			p.delivered = append(p.delivered, d)
			return nil
		})
	}()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Errorf("Relay: %v", err)
		}
	})
	t.Cleanup(stop)
	return stop
}

// ids lists the deliveries of one key in order.
func (p *post[T]) ids(key string) string {
	p.mu.Lock()
	defer p.mu.Unlock()
	var ids []string
	for _, d := range p.delivered {
		if d.Key == key {
			ids = append(ids, d.ID)
		}
	}
	return strings.Join(ids, " ")
}

func (p *post[T]) await(t *testing.T, pending, dead int) {
	t.Helper()
	testdb.Eventually(t, fmt.Sprintf("%d pending and %d dead", pending, dead), func() bool {
		b, err := p.Backlog(t.Context())
		return err == nil && b.Pending == pending && b.Dead == dead
	})
}

func TestMessagesOfCommittedTransactionsArriveIntact(t *testing.T) {
	Each(t, Everywhere, intact, intact)
}

func intact[T any](t *testing.T, e *Env[T]) {
	p := newPost(t, e, outbox.Config{PollEvery: time.Hour}) // only a commit can wake the relay
	p.start(t, nil)
	want := []outbox.Message{
		{ID: "1", Topic: `it's ? $1 \`, Key: "🙂 ", Headers: map[string]string{"a\x00": "<ü>"}, Payload: []byte{0, 0xff, '\'', '\\'}},
		{ID: "2", Key: "🙂 ", Payload: []byte(strings.Repeat("large", 100_000))},
		{ID: "3", Key: "🙂 ", Payload: []byte("x")},
	}
	Is(t, e.DB.Tx(t.Context(), func(ctx context.Context, tx T) error {
		Must(t, p.Add(ctx, tx, outbox.Message{ID: "rolled back"}))
		return errBroker
	}), errBroker)
	Must(t, e.DB.Tx(t.Context(), func(ctx context.Context, tx T) error {
		for _, bad := range []outbox.Message{
			{Key: "\xff"}, {Topic: strings.Repeat("t", 256)}, {ID: "\x00"},
			{Headers: map[string]string{"h": "\xff"}}, {Payload: make([]byte, 4<<20+1)},
		} {
			if p.Add(ctx, tx, outbox.Message{ID: "beside a bad one"}, bad) == nil {
				t.Error("a bad message was accepted")
			}
		}
		return p.Add(ctx, tx, want...)
	}))
	p.await(t, 0, 0)
	p.send(t, outbox.Message{})
	p.await(t, 0, 0)

	if len(p.delivered) != len(want)+1 {
		t.Fatalf("%d deliveries, want %d", len(p.delivered), len(want)+1)
	}
	for i, m := range want {
		d := p.delivered[i]
		if !reflect.DeepEqual(d.Message, m) || d.Attempt != 1 || time.Since(d.Created).Abs() > time.Minute {
			t.Errorf("message %s arrived as %.200v", m.ID, fmt.Sprint(d))
		}
	}
	if last := p.delivered[len(want)]; len(last.ID) < 20 || len(last.Payload) != 0 {
		t.Errorf("an empty message arrived as %+v, want a random ID", last)
	}
}

func TestOrderIsThatOfCommits(t *testing.T) { Each(t, Gated, commitOrder, commitOrder) }

func commitOrder[T any](t *testing.T, e *Env[T]) {
	p := newPost(t, e, outbox.Config{})
	p.start(t, nil)
	for round := range 2 { // on a new slot, and on one that exists
		var second sync.WaitGroup
		Must(t, e.DB.Tx(t.Context(), func(ctx context.Context, tx T) error {
			Must(t, p.Add(ctx, tx, messages("a1")...))
			second.Go(func() { p.send(t, messages("a3")...) })
			p.send(t, messages("b1")...)
			testdb.Eventually(t, "another key to pass", func() bool { return len(p.ids("b")) > 2*round })
			time.Sleep(50 * time.Millisecond) // time enough for a3 to overtake, if it could
			return p.Add(ctx, tx, messages("a2")...)
		}))
		second.Wait()
		p.await(t, 0, 0)
	}
	Equal(t, "deliveries", p.ids("a"), "a1 a2 a3 a1 a2 a3")
}

func TestDeadLetterHoldsItsKey(t *testing.T) { Each(t, Gated, deadLetters, deadLetters) }

func deadLetters[T any](t *testing.T, e *Env[T]) {
	p, ctx := newPost(t, e, outbox.Config{MaxAttempts: 3}), t.Context()
	p.send(t, messages("a1", "a2", "a3", "b1", "b2", "c1", "c2", "d1")...)
	stop := p.start(t, func(_ context.Context, d outbox.Delivery) error {
		switch {
		case d.ID == "a2":
			return errors.New("no text: \x00\xff" + strings.Repeat("é", 5000))
		case d.ID == "b1":
			return fmt.Errorf("too large: %w", outbox.ErrUndeliverable)
		case d.ID == "c1" && d.Attempt == 1:
			panic("boom")
		}
		return nil
	})
	p.await(t, 2, 2)
	stop()
	Equal(t, "deliveries", p.ids("a")+"|"+p.ids("b")+"|"+p.ids("c")+"|"+p.ids("d"), "a1||c1 c2|d1")

	dead := map[string]outbox.Delivery{}
	for after := int64(0); ; {
		page, err := p.DeadLetters(ctx, after, 1)
		if Must(t, err); len(page) == 0 {
			break
		}
		dead[page[0].ID], after = page[0], page[0].Seq
	}
	Equal(t, "attempts at a2", dead["a2"].Attempt, 3)
	Equal(t, "attempts at b1", dead["b1"].Attempt, 1)
	Equal(t, "error of b1", dead["b1"].LastError, "too large: outbox: undeliverable")

	// However long they have been parked, those behind follow at once.
	e.Server.Exec(t, "UPDATE poolgate_outbox SET due_at = '2999-01-01' WHERE due_at IS NOT NULL")
	n, err := p.Requeue(ctx, dead["a2"].Seq, 999)
	Must(t, err)
	Equal(t, "requeued", n, 1)
	n, err = p.Discard(ctx, dead["b1"].Seq, dead["b1"].Seq+1, dead["a2"].Seq)
	Must(t, err)
	Equal(t, "discarded", n, 1)
	p.start(t, nil)
	p.await(t, 0, 0)
	Equal(t, "deliveries", p.ids("a")+"|"+p.ids("b"), "a1 a2 a3|b2")
}

func TestDeadLettersCanBeSkipped(t *testing.T) { Each(t, PerServer, skipDead, skipDead) }

func skipDead[T any](t *testing.T, e *Env[T]) {
	p := newPost(t, e, outbox.Config{MaxAttempts: 2, SkipDeadLetters: true})
	p.send(t, messages("a1", "a2", "a3", "a4")...)
	p.start(t, func(_ context.Context, d outbox.Delivery) error {
		if d.ID == "a2" {
			return errBroker
		}
		return nil
	})
	p.await(t, 0, 1)
	Equal(t, "deliveries", p.ids("a"), "a1 a3 a4")
}

func TestFormatOneStaysReadable(t *testing.T) { Each(t, PerServer, formatOne, formatOne) }

func formatOne[T any](t *testing.T, e *Env[T]) {
	e.Restore(t, "format1")
	p := newPost(t, e, outbox.Config{})
	stop := p.start(t, nil)
	p.await(t, 2, 1)
	stop()
	want := outbox.Message{ID: "a1", Topic: "paid", Key: "a", Headers: map[string]string{"trace": "7"}, Payload: []byte("body")}
	if len(p.delivered) != 1 || !reflect.DeepEqual(p.delivered[0].Message, want) {
		t.Errorf("got %+v, want only %+v", p.delivered, want)
	}
	if b, err := p.Backlog(t.Context()); err != nil || b.Oldest < 24*time.Hour {
		t.Errorf("got the backlog %+v, %v; want it years old", b, err)
	}
	p.send(t, messages("a4")...) // SHA-256("a") starts with ca978
	Equal(t, "the slot of key a", e.Server.Int(t, "SELECT slot FROM poolgate_outbox_slots"), 0xca978)
}

func TestMigrations(t *testing.T) { Each(t, PerServer, migrations, migrations) }

func migrations[T any](t *testing.T, e *Env[T]) {
	CheckMigrations(t, e, outbox.Migrations(), "poolgate_outbox", func(db *retry.DB[T], table string) (migrate, use func(context.Context) error) {
		box, err := outbox.New(db, outbox.Config{Table: table})
		Must(t, err)
		return box.Migrate, func(ctx context.Context) error {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			added := db.Tx(ctx, func(ctx context.Context, tx T) error { return box.Add(ctx, tx, messages("a1")...) })
			return errors.Join(added, box.Relay(ctx, func(context.Context, outbox.Delivery) error { cancel(); return nil }))
		}
	})
	_, err := outbox.New(e.DB, outbox.Config{Concurrency: -1})
	Says(t, err, "Config.Concurrency")
}
