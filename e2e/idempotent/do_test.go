package idempotent_test

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/idempotent"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/retry"
)

var errDeclined = errors.New("declined")

type receipt struct{ Number int64 }

// shop makes payments in a table with no constraint, so a repeated one shows.
type shop[T any] struct {
	*Env[T]
	keys *idempotent.Store[T]
	runs *atomic.Int64
}

func newShop[T any](t *testing.T, e *Env[T], db *retry.DB[T], cfg idempotent.Config) shop[T] {
	keys, err := idempotent.New(cmp.Or(db, e.DB), cfg)
	Must(t, err)
	t.Cleanup(keys.Close)
	Must(t, keys.Migrate(t.Context()))
	e.Server.Exec(t, "CREATE TABLE IF NOT EXISTS payments (number bigint)")
	return shop[T]{e, keys, new(atomic.Int64)}
}

func (s shop[T]) pay(ctx context.Context, req idempotent.Request, then func() error) (receipt, bool, error) {
	return idempotent.Do(ctx, s.keys, req, func(ctx context.Context, tx T) (receipt, error) {
		r := receipt{s.runs.Add(1)}
		if err := s.Exec(ctx, tx, "INSERT INTO payments VALUES (?)", r.Number); err != nil || then == nil {
			return r, err
		}
		return r, then()
	})
}

func (s shop[T]) expect(t *testing.T, req idempotent.Request, number int64, replay bool) {
	t.Helper()
	r, replayed, err := s.pay(t.Context(), req, nil)
	if err != nil || r.Number != number || replayed != replay {
		t.Errorf("%+v: got receipt %d, replayed %v, error %v; want %d, %v", req, r.Number, replayed, err, number, replay)
	}
}

func (s shop[T]) payments(t *testing.T) int { return s.Server.Int(t, "SELECT count(*) FROM payments") }

func key(k string) idempotent.Request {
	return idempotent.Request{Key: k, Scope: "shop", Payload: []byte("5 EUR")}
}

func TestRepeatsGetTheFirstResult(t *testing.T) { Each(t, Everywhere, repeats, repeats) }

func repeats[T any](t *testing.T, e *Env[T]) {
	s, ctx := newShop(t, e, nil, idempotent.Config{}), t.Context()
	distinct := []idempotent.Request{
		key("a"), key("A"), key("a "), key("ä"), key("🙂"), key(`'; DROP TABLE payments; -- ? $1 \`), key(strings.Repeat("k", 255)),
		{Key: "a", Scope: "Shop", Payload: []byte("5 EUR")},
	}
	for _, replay := range []bool{false, true} {
		for i, req := range distinct {
			s.expect(t, req, int64(i+1), replay)
		}
	}
	_, _, err := s.pay(ctx, idempotent.Request{Key: "a", Scope: "shop", Payload: []byte("6 EUR")}, nil)
	Is(t, err, idempotent.ErrKeyReused)

	for _, bad := range []idempotent.Request{
		key(""), key("\x00"), key("\xff"), key(strings.Repeat("k", 256)),
		{Key: "k", Scope: "\xff", Payload: []byte("x")}, {Key: "k", Payload: []byte("no scope")}, {Key: "k", Scope: "no payload"},
	} {
		_, _, err := s.pay(ctx, bad, nil)
		Is(t, err, idempotent.ErrInvalidKey)
	}

	// A failure leaves the key free, and so does the failure of a transaction around it.
	_, _, err = s.pay(ctx, key("b"), func() error { return errDeclined })
	Is(t, err, errDeclined)
	Is(t, e.DB.Tx(ctx, func(ctx context.Context, _ T) error {
		for _, replay := range []bool{false, true} {
			_, replayed, err := s.pay(ctx, key("b"), nil)
			Must(t, err)
			Equal(t, "replayed within one transaction", replayed, replay)
		}
		return errDeclined
	}), errDeclined)
	s.expect(t, key("b"), s.runs.Load()+1, false)

	// A result that cannot be stored takes the write with it.
	for _, result := range []any{func() {}, struct{ cents int }{5}, strings.Repeat("x", 5<<20)} {
		if _, _, err := idempotent.Do(ctx, s.keys, key("c"), func(ctx context.Context, tx T) (any, error) {
			return result, e.Exec(ctx, tx, "INSERT INTO payments VALUES (0)")
		}); err == nil {
			t.Errorf("a result of type %T was accepted", result)
		}
	}
	Equal(t, "payments", s.payments(t), len(distinct)+1)
}

func TestConcurrentRepeatsWriteOnce(t *testing.T) { Each(t, Everywhere, concurrent, concurrent) }

func concurrent[T any](t *testing.T, e *Env[T]) {
	// A second pool stands for another process, whose repeats meet ours only in
	// the database. Under clientFoundRows, MySQL counts affected rows differently.
	far := e.On(t, e.DSN+e.Pick("", "&clientFoundRows=true"), 4)
	patient := retry.Config{MaxAttempts: 20}
	shops := []shop[T]{
		newShop(t, e, e.NewDB(t, patient), idempotent.Config{}),
		newShop(t, far, far.NewDB(t, patient).With(retry.Options{Isolation: sql.LevelSerializable}), idempotent.Config{}),
	}
	shops[1].runs = shops[0].runs
	const rounds = 5
	for round := range rounds {
		var (
			wg       sync.WaitGroup
			receipts [12]receipt
			firsts   atomic.Int64
		)
		for i := range receipts {
			wg.Go(func() {
				r, replayed, err := shops[i%2].pay(t.Context(), key(fmt.Sprint(round)), func() error {
					time.Sleep(10 * time.Millisecond) // lets the repeats arrive
					return nil
				})
				if receipts[i] = r; err != nil {
					t.Error(err)
				} else if !replayed {
					firsts.Add(1)
				}
			})
		}
		wg.Wait()
		Equal(t, "calls that were no replay", firsts.Load(), 1)
		for _, r := range receipts {
			Equal(t, "receipt", r, receipts[0])
		}
	}
	Equal(t, "payments", shops[0].payments(t), rounds)
}

func TestRepeatsWaitWithoutAConnection(t *testing.T) { Each(t, PerServer, repeatsWait, repeatsWait) }

func repeatsWait[T any](t *testing.T, e *Env[T]) {
	s := newShop(t, e, nil, idempotent.Config{})
	release := make(chan struct{})
	var wg sync.WaitGroup
	for range 20 {
		wg.Go(func() {
			if _, _, err := s.pay(t.Context(), key("a"), func() error { <-release; return nil }); err != nil {
				t.Error(err)
			}
		})
	}
	testdb.Eventually(t, "19 repeats to wait in the gate", func() bool { return e.Gate.Stats().Waiting == 19 })
	Equal(t, "connections in use", e.InUse(), 1)
	close(release)
	wg.Wait()
	Equal(t, "payments", s.payments(t), 1)
}

func TestLostCommitIsReconciled(t *testing.T) { Each(t, Everywhere, reconciled, reconciled) }

func reconciled[T any](t *testing.T, e *Env[T]) {
	s := newShop(t, e, e.NewDB(t, retry.Config{CommitTimeout: 2 * time.Second}), idempotent.Config{})
	once := func(trap func()) func() error {
		trap = sync.OnceFunc(trap)
		return func() error { trap(); return nil }
	}
	for i, c := range []struct {
		name string
		trap func(relay.Match) <-chan struct{}
		runs int64
	}{
		{"withheld", e.Relay.WithholdReply, 1},
		{"dropped", e.Relay.DropReply, 1},
		{"unsent", e.Relay.DropRequest, 2},
	} {
		before := s.runs.Load()
		r, _, err := s.pay(t.Context(), key(c.name), once(func() { c.trap(relay.Commit) }))
		if err != nil {
			t.Errorf("%s: %v", c.name, err)
		}
		Equal(t, c.name+": runs", s.runs.Load()-before, c.runs)
		Equal(t, c.name+": receipt", r.Number, s.runs.Load())
		Equal(t, c.name+": payments", s.payments(t), i+1)
	}

	// With no way to look the key up, the outcome stays unknown.
	alone := newShop(t, e.On(t, e.RelayDSN, 1), nil, idempotent.Config{})
	_, _, err := alone.pay(t.Context(), key("unreachable"), once(func() {
		e.Relay.Refuse(true)
		e.Relay.DropReply(relay.Commit)
	}))
	Is(t, err, retry.ErrOutcomeUnknown)
	if errors.Is(err, poolgate.ErrOverloaded) {
		t.Errorf("%v claims that nothing was sent", err)
	}
	newShop(t, e.On(t, e.DSN, 1), nil, idempotent.Config{}).expect(t, key("unreachable"), 1, true)
}

func TestKeysExpire(t *testing.T) { Each(t, PerServer, expire, expire) }

func expire[T any](t *testing.T, e *Env[T]) {
	// Expiry must not depend on a session's time zone.
	e = e.On(t, e.DSN+e.Pick("&timezone=Pacific/Kiritimati", "&time_zone=%27%2B13:00%27"), 2)
	lasting := newShop(t, e, nil, idempotent.Config{TTL: time.Hour})
	brief := newShop(t, e, nil, idempotent.Config{TTL: time.Microsecond})
	brief.runs = lasting.runs

	brief.expect(t, key("a"), 1, false)
	lasting.expect(t, idempotent.Request{Key: "a", Scope: "shop", Payload: []byte("another")}, 2, false)
	brief.expect(t, idempotent.Request{Key: "a", Scope: "shop", Payload: []byte("another")}, 2, true)

	e.Server.Exec(t, "INSERT INTO poolgate_idempotency (scope, request_key, created_at, expires_at) "+
		"SELECT '', seq, '2020-01-01', '2020-01-02' FROM "+e.Numbers(2500))
	deleted, err := lasting.keys.Purge(t.Context())
	Must(t, err)
	Equal(t, "keys deleted", deleted, 2500)
	Equal(t, "keys left", e.Server.Int(t, "SELECT count(*) FROM poolgate_idempotency"), 1)
}

func TestFormatOneStaysReadable(t *testing.T) { Each(t, PerServer, formatOne, formatOne) }

func formatOne[T any](t *testing.T, e *Env[T]) {
	e.Restore(t, "format1")
	s := newShop(t, e, nil, idempotent.Config{})
	s.expect(t, key("1"), 9007199254740993, true)
	_, _, err := s.pay(t.Context(), key("2"), nil)
	Says(t, err, "format 2")
	Equal(t, "payments", s.payments(t), 0)
	s.expect(t, key("new"), 1, false)
}

func TestMigrations(t *testing.T) { Each(t, PerServer, migrations, migrations) }

func migrations[T any](t *testing.T, e *Env[T]) {
	CheckMigrations(t, e, idempotent.Migrations(), "poolgate_idempotency", func(db *retry.DB[T], table string) (migrate, use func(context.Context) error) {
		keys, err := idempotent.New(db, idempotent.Config{Table: table})
		Must(t, err)
		t.Cleanup(keys.Close)
		return keys.Migrate, func(ctx context.Context) error {
			_, _, err := idempotent.Do(ctx, keys, key("a"), func(context.Context, T) (int, error) { return 1, nil })
			return err
		}
	})
	_, err := idempotent.New(e.DB, idempotent.Config{Table: "keys; DROP TABLE x", TTL: -1})
	Says(t, err, "Config.Table", "Config.TTL")
}

func TestNestedReplayDoesNotPassALostWriteOffAsDone(t *testing.T) {
	Each(t, PerServer, nestedReplay, nestedReplay)
}

// onDecode runs its hook between the reading of a stored result and the rollback that follows.
type onDecode struct{}

var decodeHooks sync.Map // of func(), by the stored text

func (*onDecode) UnmarshalJSON(stored []byte) error {
	if hook, ok := decodeHooks.LoadAndDelete(string(stored)); ok {
		hook.(func())()
	}
	return nil
}

func nestedReplay[T any](t *testing.T, e *Env[T]) {
	s := newShop(t, e, nil, idempotent.Config{})
	_, _, err := idempotent.Do(t.Context(), s.keys, key("inner"), func(context.Context, T) (string, error) { return t.Name(), nil })
	Must(t, err)
	decodeHooks.Store(`"`+t.Name()+`"`, e.Relay.Cut)

	_, replayed, err := idempotent.Do(t.Context(), s.keys, key("outer"), func(ctx context.Context, tx T) (int, error) {
		Must(t, s.Exec(ctx, tx, "INSERT INTO payments VALUES (1)"))
		_, _, err := idempotent.Do(ctx, s.keys, key("inner"), func(context.Context, T) (onDecode, error) { return onDecode{}, errDeclined })
		return 1, err
	})
	Is(t, err, retry.ErrRolledBack)
	Equal(t, "replayed", replayed, false)
	Equal(t, "payments", s.payments(t), 0)
}

// lossy is written as text, and cannot be read back.
type lossy struct{ cents int }

func (l lossy) MarshalJSON() ([]byte, error) { return fmt.Appendf(nil, `{"cents":%d}`, l.cents), nil }

func TestResultThatWouldChangeTakesItsWriteWithIt(t *testing.T) { Each(t, PerServer, changed, changed) }

func changed[T any](t *testing.T, e *Env[T]) {
	s := newShop(t, e, nil, idempotent.Config{})
	type stamped struct {
		time.Time
		Cents int
	}
	for _, err := range []error{payWith(t, s, lossy{500}), payWith(t, s, stamped{time.Now(), 500})} {
		Says(t, err, "ents: it does not come back equal")
	}
	Equal(t, "payments", s.payments(t), 0)
}

func payWith[T, R any](t *testing.T, s shop[T], result R) error {
	_, _, err := idempotent.Do(t.Context(), s.keys, key("a"), func(ctx context.Context, tx T) (R, error) {
		return result, s.Exec(ctx, tx, "INSERT INTO payments VALUES (0)")
	})
	return err
}

func TestOneRequestNestsInTwoDatabasesOfOneGate(t *testing.T) {
	Each(t, Gated, twoDatabases, twoDatabases)
}

func twoDatabases[T any](t *testing.T, e *Env[T]) {
	other := *e
	other.Server = e.Database(t)
	other.Pool = e.OpenOn(t, e.Gate, other.Server.DSN())
	other.DB = other.NewDB(t, retry.Config{})
	orders, ledger := newShop(t, e, nil, idempotent.Config{}), newShop(t, &other, nil, idempotent.Config{})
	for _, replay := range []bool{false, true} {
		_, replayed, err := idempotent.Do(t.Context(), orders.keys, key("a"), func(ctx context.Context, tx T) (receipt, error) {
			r, _, err := ledger.pay(ctx, key("a"), nil)
			return r, errors.Join(err, e.Exec(ctx, tx, "INSERT INTO payments VALUES (1)"))
		})
		Must(t, err)
		Equal(t, "replayed", replayed, replay)
	}
	Equal(t, "payments in each", [2]int{orders.payments(t), ledger.payments(t)}, [2]int{1, 1})
}
