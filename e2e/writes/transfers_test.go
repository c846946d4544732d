package writes_test

import (
	"cmp"
	"context"
	"database/sql"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/idempotent"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/outbox"
	"github.com/poolgate/poolgate/retry"
)

var transfersFlag = flag.Int("transfers", 0, "transfers on each driver (default 10,000 on pgx and 1,000 on the others)")

const accounts = 200

var quickOutbox = outbox.Config{Timeout: time.Second, PollEvery: 100 * time.Millisecond, BaseDelay: 10 * time.Millisecond, Logger: Quiet}

type transfer struct{ from, to, cents int }

func TestTransfersSurviveFaults(t *testing.T) {
	Each(t, slices.Concat(Gated, Bounced), transfers, transfers)
}

func transfers[T any](t *testing.T, e *Env[T]) {
	count := 1000
	if e.Handle == Gated[0] {
		count = 10_000
	}
	plan, balances := planTransfers(cmp.Or(*transfersFlag, count))
	b := newBank(t, e)
	in := &inbox{t: t, seen: map[string]bool{}, latest: map[string]int{}}

	var work sync.WaitGroup
	relayCtx, stopRelay := context.WithCancel(context.Background())
	defer work.Wait()
	defer stopRelay()
	killed := startDoomedRelay(t, e, in)
	work.Go(func() {
		<-killed
		_ = b.box.Relay(relayCtx, func(_ context.Context, d outbox.Delivery) error { // its last round may meet a fault
			in.receive(d.ID, d.Key, string(d.Payload))
			return nil
		})
	})

	var (
		clients      sync.WaitGroup
		next, sprung atomic.Int64
	)
	for range 8 {
		clients.Go(func() {
			for i := int(next.Add(1)) - 1; i < len(plan) && !t.Failed(); i = int(next.Add(1)) - 1 {
				r := []*relay.Relay{e.Relay, e.Behind}[i/400%2] // on either side of PgBouncer
				traps := []func(relay.Match) <-chan struct{}{r.WithholdReply, r.DropReply, r.DropRequest}
				switch fault := i / 100 % 4; {
				case i%100 != 50:
				case fault == len(traps):
					r.Cut()
				default:
					trap := traps[fault](relay.Commit)
					work.Go(func() {
						select {
						case <-trap:
							sprung.Add(1)
						case <-relayCtx.Done():
						}
					})
				}
				b.submit(t, i, plan[i])
			}
		})
	}
	clients.Wait()
	testdb.Within(t, time.Minute, "every message to be delivered", func() bool {
		return t.Failed() || in.distinct() == len(plan) && e.Server.Int(t, "SELECT count(*) FROM poolgate_outbox") == 0
	})

	for id, want := range balances {
		Equal(t, fmt.Sprint("balance of account ", id), e.Server.Int(t, fmt.Sprint("SELECT cents FROM accounts WHERE id = ", id)), want)
	}
	Equal(t, "transfers made", e.Server.Int(t, "SELECT sum(sent) FROM accounts"), len(plan))
	if sprung.Load() < int64(len(plan)/200) || b.replays.Load() == 0 {
		t.Errorf("only %d commits were lost and %d reconciled: the faults did not bite", sprung.Load(), b.replays.Load())
	}
	t.Logf("%d transfers, %d lost commits, %d replays, %d duplicate deliveries, %+v",
		len(plan), sprung.Load(), b.replays.Load(), in.duplicates, b.db.Stats())
}

func planTransfers(n int) (plan []transfer, balances [accounts]int) {
	random := rand.New(rand.NewPCG(1, 2))
	for range n {
		from := random.IntN(accounts)
		tr := transfer{from, (from + 1 + random.IntN(accounts-1)) % accounts, 1 + random.IntN(1000)}
		balances[tr.from] -= tr.cents
		balances[tr.to] += tr.cents
		plan = append(plan, tr)
	}
	return plan, balances
}

type bank[T any] struct {
	*Env[T]
	db      *retry.DB[T]
	keys    *idempotent.Store[T]
	box     *outbox.Outbox[T]
	replays atomic.Int64
}

func newBank[T any](t *testing.T, e *Env[T]) *bank[T] {
	b := &bank[T]{Env: e, db: e.NewDB(t, retry.Config{CommitTimeout: time.Second})}
	var err error
	b.keys, err = idempotent.New(b.db, idempotent.Config{})
	Must(t, err)
	t.Cleanup(b.keys.Close)
	b.box, err = outbox.New(b.db, quickOutbox)
	Must(t, err)
	Must(t, b.keys.Migrate(t.Context()))
	Must(t, b.box.Migrate(t.Context()))
	e.Server.Exec(t, "CREATE TABLE accounts (id int PRIMARY KEY, cents int, sent int)")
	e.Server.Exec(t, "INSERT INTO accounts SELECT seq - 1, 0, 0 FROM "+e.Numbers(accounts))
	return b
}

// submit acts as a client that repeats its request until it has an answer. The
// message carries the sender's count of transfers, which shows its order.
func (b *bank[T]) submit(t *testing.T, i int, tr transfer) {
	req := idempotent.Request{Key: strconv.Itoa(i), Scope: "bank", Payload: fmt.Append(nil, tr)}
	for giveUp := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		receipt, replayed, err := idempotent.Do(t.Context(), b.keys, req, func(ctx context.Context, tx T) (int, error) {
			err := b.Exec(ctx, tx, `UPDATE accounts SET cents = cents + CASE id WHEN ? THEN -1 ELSE 1 END * ?,
				sent = sent + CASE id WHEN ? THEN 1 ELSE 0 END WHERE id IN (?, ?)`, tr.from, tr.cents, tr.from, tr.from, tr.to)
			if err != nil {
				return 0, err
			}
			var sent string
			if err := b.Scan(ctx, tx, fmt.Sprint("SELECT concat(sent) FROM accounts WHERE id = ", tr.from), &sent); err != nil {
				return 0, err
			}
			return i, b.box.Add(ctx, tx, outbox.Message{ID: req.Key, Key: strconv.Itoa(tr.from), Payload: []byte(sent)})
		})
		if replayed {
			b.replays.Add(1)
		}
		if err == nil {
			Equal(t, "receipt", receipt, i)
			return
		}
		if time.Now().After(giveUp) {
			t.Errorf("transfer %d: %v", i, err)
			return
		}
	}
}

// inbox is a receiver that drops duplicates, and checks the order of the rest.
type inbox struct {
	t          *testing.T
	mu         sync.Mutex
	seen       map[string]bool
	latest     map[string]int
	duplicates int
}

func (in *inbox) receive(id, key, sent string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.seen[id] {
		in.duplicates++
		return
	}
	in.seen[id] = true
	in.latest[key]++
	Equal(in.t, "next message of account "+key, sent, strconv.Itoa(in.latest[key]))
}

func (in *inbox) distinct() int {
	in.mu.Lock()
	defer in.mu.Unlock()
	return len(in.seen)
}

// startDoomedRelay runs a relay in a process of its own, and kills it in the
// middle of its hundredth delivery, which is never received.
func startDoomedRelay[T any](t *testing.T, e *Env[T], in *inbox) (killed <-chan struct{}) {
	ctx, kill := context.WithCancel(t.Context())
	dead := make(chan struct{})
	var deliveries atomic.Int64
	broker := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if deliveries.Add(1) >= 100 {
			kill()
			<-dead
			return
		}
		in.receive(r.FormValue("id"), r.FormValue("key"), r.FormValue("sent"))
	}))
	t.Cleanup(broker.Close)

	cmd := exec.CommandContext(ctx, os.Args[0], "-test.run=^TestDoomedRelayProcess$", "-test.timeout=2m")
	cmd.Env = append(os.Environ(), "RELAY_DRIVER="+e.Driver, "RELAY_DSN="+e.Server.DSN(), "RELAY_BROKER="+broker.URL)
	go func() {
		defer close(dead)
		if output, err := cmd.CombinedOutput(); ctx.Err() == nil {
			t.Errorf("the relay's process ended by itself: %v\n%s", err, output)
		}
	}()
	t.Cleanup(func() { kill(); <-dead })
	return dead
}

func TestDoomedRelayProcess(t *testing.T) {
	h := Handle{Driver: os.Getenv("RELAY_DRIVER"), Gated: true}
	switch h.Driver {
	case "":
		t.Skip("TestTransfersSurviveFaults runs this in a process of its own")
	case "pgxpool":
		relayToBroker(t, &Env[pgx.Tx]{Handle: h})
	default:
		relayToBroker(t, &Env[*sql.Tx]{Handle: h})
	}
}

func relayToBroker[T any](t *testing.T, e *Env[T]) {
	box, err := outbox.New(e.On(t, os.Getenv("RELAY_DSN"), 2).DB, quickOutbox)
	Must(t, err)
	Must(t, box.Relay(t.Context(), func(_ context.Context, d outbox.Delivery) error {
		reply, err := http.PostForm(os.Getenv("RELAY_BROKER"), url.Values{"id": {d.ID}, "key": {d.Key}, "sent": {string(d.Payload)}})
		if err != nil {
			return err
		}
		return reply.Body.Close()
	}))
}
