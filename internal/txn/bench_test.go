package txn_test

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/fallback"
	"github.com/poolgate/poolgate/idempotent"
	"github.com/poolgate/poolgate/internal/testdb"
	. "github.com/poolgate/poolgate/internal/txn/txntest"
	"github.com/poolgate/poolgate/outbox"
)

// versus runs the two in turn, so that both meet the same noise, and reports
// the median time of each.
func versus(b *testing.B, byHand, helper func(ctx context.Context) error) {
	ctx, cancel := context.WithTimeout(b.Context(), time.Hour)
	defer cancel()
	var times [2][]time.Duration
	for b.Loop() {
		for i, run := range []func(context.Context) error{byHand, helper} {
			start := time.Now()
			err := run(ctx)
			times[i] = append(times[i], time.Since(start))
			Must(b, err)
		}
	}
	b.ReportMetric(0, "ns/op")
	for i, unit := range []string{"µs-by-hand", "µs-helper"} {
		slices.Sort(times[i])
		b.ReportMetric(float64(times[i][len(times[i])/2])/float64(time.Microsecond), unit)
	}
}

// bare is a driver's own API.
type bare[T any] struct {
	tx   func(ctx context.Context, fn func(T) error) error
	exec func(ctx context.Context, tx T, query string, args ...any) error
}

func barePgx(pool *pgxpool.Pool) bare[pgx.Tx] {
	return bare[pgx.Tx]{
		tx: func(ctx context.Context, fn func(pgx.Tx) error) error { return pgx.BeginFunc(ctx, pool, fn) },
		exec: func(ctx context.Context, tx pgx.Tx, query string, args ...any) error {
			_, err := tx.Exec(ctx, query, args...)
			return err
		},
	}
}

func bareSQL(db *sql.DB) bare[*sql.Tx] {
	return bare[*sql.Tx]{
		tx: func(ctx context.Context, fn func(*sql.Tx) error) error {
			tx, err := db.BeginTx(ctx, nil)
			if err != nil {
				return err
			}
			defer tx.Rollback()
			if err := fn(tx); err != nil {
				return err
			}
			return tx.Commit()
		},
		exec: func(ctx context.Context, tx *sql.Tx, query string, args ...any) error {
			_, err := tx.ExecContext(ctx, query, args...)
			return err
		},
	}
}

func BenchmarkWrites(b *testing.B) {
	for _, h := range append(slices.Clone(Gated), Handle{Driver: "mysql"}) {
		b.Run(h.String(), func(b *testing.B) {
			if h.Driver == "pgxpool" {
				e := direct[pgx.Tx](b, h)
				writes(b, e, barePgx(e.Pgx))
			} else {
				e := direct[*sql.Tx](b, h)
				writes(b, e, bareSQL(e.SQL))
			}
		})
	}
}

func direct[T any](b *testing.B, h Handle) *Env[T] {
	e := New[T](b, h)
	return e.On(b, e.Server.DSN(), 4)
}

func writes[T any](b *testing.B, e *Env[T], hand bare[T]) {
	keys, err := idempotent.New(e.DB, idempotent.Config{})
	Must(b, err)
	defer keys.Close()
	box, err := outbox.New(e.DB, outbox.Config{})
	Must(b, err)
	Must(b, errors.Join(keys.Migrate(b.Context()), box.Migrate(b.Context())))
	e.Server.Exec(b, "CREATE TABLE accounts (id int PRIMARY KEY, cents bigint)")
	e.Server.Exec(b, "INSERT INTO accounts VALUES (1, 0)")

	update := e.Flavor.SQL("UPDATE accounts SET cents = cents + ? WHERE id = 1")
	write := func(ctx context.Context, tx T) error { return hand.exec(ctx, tx, update, 5) }
	payload := make([]byte, 200)

	b.Run("transaction", func(b *testing.B) {
		versus(b,
			func(ctx context.Context) error { return hand.tx(ctx, func(tx T) error { return write(ctx, tx) }) },
			func(ctx context.Context) error { return e.DB.Tx(ctx, write) })
	})

	b.Run("idempotent", func(b *testing.B) {
		type receipt struct{ Cents int }
		claim := e.Flavor.SQL("INSERT INTO poolgate_idempotency (scope, request_key, created_at, expires_at) VALUES (?, ?, {now}, {after}) {relock scope, request_key}")
		store := e.Flavor.SQL("UPDATE poolgate_idempotency SET format = 1, fingerprint = ?, result = ? WHERE scope = ? AND request_key = ?")
		versus(b, func(ctx context.Context) error {
			key, sum := rand.Text(), sha256.Sum256(payload)
			return hand.tx(ctx, func(tx T) error {
				result, err := json.Marshal(receipt{5})
				return errors.Join(err, hand.exec(ctx, tx, claim, "", key, time.Hour.Microseconds()), write(ctx, tx), hand.exec(ctx, tx, store, sum[:], result, "", key))
			})
		}, func(ctx context.Context) error {
			_, _, err := idempotent.Do(ctx, keys, idempotent.Request{Key: rand.Text(), Payload: payload}, func(ctx context.Context, tx T) (receipt, error) {
				return receipt{5}, write(ctx, tx)
			})
			return err
		})
	})

	b.Run("outbox", func(b *testing.B) {
		const (
			lock   = "INSERT INTO poolgate_outbox_slots (slot) VALUES (1) {relock slot}"
			insert = "INSERT INTO poolgate_outbox (id, topic, msg_key, payload, created_at, due_at) SELECT ?, ?, ?, ?, {now}, {now}"
		)
		lockFirst := e.Flavor.SQL(lock)
		add := e.Flavor.SQL(e.Pick("WITH l AS ("+lock+" RETURNING 1) "+insert+" FROM (SELECT count(*) FROM l) AS w", insert))
		versus(b, func(ctx context.Context) error {
			return hand.tx(ctx, func(tx T) error {
				err := write(ctx, tx)
				if e.MySQL() {
					err = errors.Join(err, hand.exec(ctx, tx, lockFirst))
				}
				return errors.Join(err, hand.exec(ctx, tx, add, rand.Text(), "paid", "by hand", payload))
			})
		}, func(ctx context.Context) error {
			return e.DB.Tx(ctx, func(ctx context.Context, tx T) error {
				return errors.Join(write(ctx, tx), box.Add(ctx, tx, outbox.Message{Topic: "paid", Key: "helper", Payload: payload}))
			})
		})
	})
}

// BenchmarkRelay has one relay empty a backlog into a function that does nothing.
func BenchmarkRelay(b *testing.B) {
	b.Run("pgx", func(b *testing.B) { drain(b, direct[pgx.Tx](b, PerServer[0])) })
	b.Run("mysql", func(b *testing.B) { drain(b, direct[*sql.Tx](b, PerServer[1])) })
}

func drain[T any](b *testing.B, e *Env[T]) {
	const backlog = 20_000
	box, err := outbox.New(e.DB, outbox.Config{})
	Must(b, err)
	Must(b, box.Migrate(b.Context()))
	for _, keys := range []int{1, 100, backlog} {
		b.Run("keys="+strconv.Itoa(keys), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				e.Server.Exec(b, "TRUNCATE poolgate_outbox")
				e.Server.Exec(b, e.Flavor.SQL(fmt.Sprintf(
					"INSERT INTO poolgate_outbox (id, topic, msg_key, payload, created_at, due_at) SELECT 'id', '', concat(seq %% %d), 'payload', {now}, {now} FROM "+
						e.Pick("generate_series(1, %d) seq", "seq_1_to_%d"), keys, backlog)))
				b.StartTimer()
				ctx, stop := context.WithCancel(b.Context())
				var delivered atomic.Int64
				Must(b, box.Relay(ctx, func(context.Context, outbox.Delivery) error {
					if delivered.Add(1) == backlog {
						stop()
					}
					return nil
				}))
				stop()
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(backlog*b.N)/b.Elapsed().Seconds(), "messages/s")
		})
	}
}

func BenchmarkReads(b *testing.B) {
	primary, server := testdb.PrivatePostgres(b, nil)
	primary.Exec(b, "CREATE TABLE prices AS SELECT id, id AS cents FROM generate_series(1, 1000) id")
	primary.Exec(b, "ALTER TABLE prices ADD PRIMARY KEY (id)")
	standby, _ := testdb.Replica(b, primary, server)
	main, replica := Gated[0].Open(b, primary.DSN(), 4).Pgx, Gated[0].Open(b, standby.DSN(), 4).Pgx
	reads, err := fallback.NewPgx(main, fallback.Config[*pgxpool.Pool]{Replicas: []fallback.Replica[*pgxpool.Pool]{{DB: replica}}})
	Must(b, err)
	defer reads.Close()
	testdb.Eventually(b, "a measurement", func() bool { return reads.Status()[0].Err == nil })

	price := func(ctx context.Context, db *pgxpool.Pool, id int) (cents int, err error) {
		err = db.QueryRow(ctx, "SELECT cents FROM prices WHERE id = $1", id).Scan(&cents)
		return cents, err
	}
	read := func(ctx context.Context, db *pgxpool.Pool) error { _, err := price(ctx, db, 7); return err }
	cache, err := fallback.NewCache(reads, fallback.CacheConfig{}, price)
	Must(b, err)
	get := func(maxAge time.Duration) func(context.Context) error {
		return func(ctx context.Context) error {
			_, err := cache.Get(ctx, 7, fallback.Freshness{MaxAge: maxAge})
			return err
		}
	}
	onPrimary := func(ctx context.Context) error { return read(ctx, main) }

	b.Run("replica", func(b *testing.B) {
		versus(b,
			func(ctx context.Context) error { return read(ctx, replica) },
			func(ctx context.Context) error { return reads.Read(ctx, time.Minute, read) })
	})
	b.Run("miss", func(b *testing.B) { versus(b, onPrimary, get(0)) })
	b.Run("hit", func(b *testing.B) { versus(b, onPrimary, get(time.Hour)) })
}
