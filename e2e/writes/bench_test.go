package writes_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/idempotent"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/internal/testkit/versus"
	"github.com/poolgate/poolgate/internal/write/txn"
	"github.com/poolgate/poolgate/outbox"
)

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
	e.Server.Exec(b, "INSERT INTO accounts SELECT seq - 1, 0 FROM "+e.Numbers(1000))

	const (
		lockSQL   = "INSERT INTO poolgate_outbox_slots (slot) VALUES (?) {relock slot}"
		insertSQL = "INSERT INTO poolgate_outbox (id, topic, msg_key, payload, created_at, due_at) SELECT ?, ?, ?, ?, {now}, {now}"
	)
	var (
		update     = e.Flavor.SQL("UPDATE accounts SET cents = cents + 5 WHERE id = ?")
		claim      = e.Flavor.SQL("INSERT INTO poolgate_idempotency (scope, request_key, created_at, expires_at) VALUES (?, ?, {now}, {after}) {relock scope, request_key}")
		store      = e.Flavor.SQL("UPDATE poolgate_idempotency SET format = 1, fingerprint = ?, result = ? WHERE scope = ? AND request_key = ?")
		lock       = e.Flavor.SQL(lockSQL)
		insert     = e.Flavor.SQL(insertSQL)
		lockAndAdd = e.Flavor.SQL("WITH l AS (" + lockSQL + " RETURNING 1) " + insertSQL + " FROM (SELECT count(*) FROM l) AS w")
	)
	for _, size := range []struct {
		name                 string
		bytes, keys, callers int
	}{{"usual", 1000, 10_000, 1}, {"large", 10_000, 100_000, 1}, {"crowded", 1000, 0, 80}} {
		payload := bytes.Repeat([]byte(rand.Text()[:25]), size.bytes/25)
		type receipt struct{ Text string }
		result := receipt{string(payload)}

		b.Run(size.name+"/transaction", func(b *testing.B) {
			versus.Run(b, size.callers, func(ctx context.Context, id int) error {
				return hand.tx(ctx, func(tx T) error { return hand.exec(ctx, tx, update, id) })
			}, func(ctx context.Context, id int) error {
				return e.DB.Tx(ctx, func(ctx context.Context, tx T) error { return hand.exec(ctx, tx, update, id) })
			})
		})

		b.Run(size.name+"/idempotent", func(b *testing.B) {
			e.Server.Exec(b, e.Flavor.SQL("INSERT INTO poolgate_idempotency (scope, request_key, created_at, expires_at) "+
				"SELECT 'shop', concat(seq, '"+rand.Text()+"'), {now}, '2999-01-01' FROM "+e.Numbers(max(size.keys, 1))))
			versus.Run(b, size.callers, func(ctx context.Context, id int) error {
				key, sum := rand.Text(), sha256.Sum256(payload)
				return hand.tx(ctx, func(tx T) error {
					stored, err := json.Marshal(result)
					return errors.Join(err, hand.exec(ctx, tx, claim, "shop", key, time.Hour.Microseconds()),
						hand.exec(ctx, tx, update, id), hand.exec(ctx, tx, store, sum[:], stored, "shop", key))
				})
			}, func(ctx context.Context, id int) error {
				_, _, err := idempotent.Do(ctx, keys, idempotent.Request{Key: rand.Text(), Scope: "shop", Payload: payload}, func(ctx context.Context, tx T) (receipt, error) {
					return result, hand.exec(ctx, tx, update, id)
				})
				return err
			})
		})

		b.Run(size.name+"/outbox", func(b *testing.B) {
			versus.Run(b, size.callers, func(ctx context.Context, id int) error {
				return hand.tx(ctx, func(tx T) error {
					err, key := hand.exec(ctx, tx, update, id), strconv.Itoa(id)
					if e.MySQL() {
						return errors.Join(err, hand.exec(ctx, tx, strings.Replace(lock, "?", key, 1)), hand.exec(ctx, tx, insert, rand.Text(), "paid", key, payload))
					}
					return errors.Join(err, hand.exec(ctx, tx, lockAndAdd, id, rand.Text(), "paid", key, payload))
				})
			}, func(ctx context.Context, id int) error {
				return e.DB.Tx(ctx, func(ctx context.Context, tx T) error {
					return errors.Join(hand.exec(ctx, tx, update, id), box.Add(ctx, tx, outbox.Message{Topic: "paid", Key: strconv.Itoa(id), Payload: payload}))
				})
			})
		})
	}
}

// BenchmarkRelay has one relay empty a backlog into a function that does nothing.
func BenchmarkRelay(b *testing.B) {
	b.Run("pgx", func(b *testing.B) { drain(b, direct[pgx.Tx](b, Gated[0])) })
	b.Run("stdlib", func(b *testing.B) { drain(b, direct[*sql.Tx](b, Gated[1])) })
	b.Run("mysql", func(b *testing.B) { drain(b, direct[*sql.Tx](b, Gated[3])) })
}

func drain[T any](b *testing.B, e *Env[T]) {
	box, err := outbox.New(e.DB, outbox.Config{})
	Must(b, err)
	Must(b, box.Migrate(b.Context()))
	relay := func(ctx context.Context, backlog int) error {
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		var delivered atomic.Int64
		return box.Relay(ctx, func(context.Context, outbox.Delivery) error {
			if delivered.Add(1) == int64(backlog) {
				stop()
			}
			return nil
		})
	}
	// The usual loop keeps no order, and holds its connection while it delivers.
	byHand := func(ctx context.Context, backlog int) (err error) {
		for ; backlog > 0 && err == nil; backlog -= 32 {
			err = (*txn.DB[T])(e.DB).Tx(ctx, func(ctx context.Context, tx txn.Open[T]) error {
				var seqs []int64
				if err := tx.Querier().Query(ctx, func(r txn.Row) error {
					var d outbox.Delivery
					err := r.Scan(&d.Seq, &d.ID, &d.Topic, &d.Payload)
					seqs = append(seqs, d.Seq)
					return err
				}, "SELECT seq, id, topic, payload FROM poolgate_outbox ORDER BY seq LIMIT 32 FOR UPDATE SKIP LOCKED"); err != nil {
					return err
				}
				query, args := e.Flavor.Numeric(e.Flavor.SQL("DELETE FROM poolgate_outbox WHERE seq {ids}"), seqs)
				_, err := tx.Querier().Exec(ctx, query, args...)
				return err
			})
		}
		return err
	}
	// The backlog built up at 5,000 messages a second.
	added := e.Pick("{now} + (seq * 200 - 60000000) * interval '1 microsecond'", "{now} + INTERVAL CAST(seq AS SIGNED) * 200 - 60000000 MICROSECOND")
	for _, backlog := range []int{10_000, 100_000} {
		for _, c := range []struct {
			name  string
			keys  int
			empty func(context.Context, int) error
		}{{"by-hand", backlog, byHand}, {"one-key", 1, relay}, {"100-per-key", backlog / 100, relay}, {"1-per-key", backlog, relay}} {
			b.Run(fmt.Sprint(backlog, "/", c.name), func(b *testing.B) {
				for b.Loop() {
					b.StopTimer()
					e.Server.Exec(b, "TRUNCATE poolgate_outbox")
					e.Server.Exec(b, e.Flavor.SQL(fmt.Sprintf("INSERT INTO poolgate_outbox (id, topic, msg_key, payload, created_at, due_at) "+
						"SELECT 'id', '', concat(seq %% %d), 'payload', {now}, %s FROM %s", c.keys, added, e.Numbers(backlog))))
					b.StartTimer()
					Must(b, c.empty(b.Context(), backlog))
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(float64(backlog*b.N)/b.Elapsed().Seconds(), "messages/s")
			})
		}
	}
}
