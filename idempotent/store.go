// Package idempotent makes a write happen once however often it is asked for.
// The caller's key and the write's result are stored in the write's own
// transaction, so they exist exactly if the write does.
package idempotent

import (
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/write/schema"
	"github.com/poolgate/poolgate/internal/write/txn"
	"github.com/poolgate/poolgate/retry"
)

// Config describes a [Store]. Its zero values are good defaults.
type Config struct {
	// TTL is how long a key is remembered, by the server's clock. After that the
	// same key makes a new write. Zero means 24 hours.
	TTL time.Duration
	// Table names the table. Empty means "poolgate_idempotency".
	Table string
	// Logger hears when expired keys cannot be deleted. Nil means slog.Default().
	Logger *slog.Logger
}

// Store keeps keys for transactions of type T. It is safe for concurrent use.
type Store[T any] struct {
	db         *txn.DB[T]
	ttl        time.Duration
	table      schema.Table
	statements map[*dialect.Flavor]*statements
	// gateKey starts the keys of this Store's requests in the gate. One gate may
	// serve several databases, in each of which a request is a write of its own.
	gateKey string

	stop    context.CancelFunc
	purging sync.WaitGroup
}

var storeCount atomic.Int64

//go:embed migrations
var files embed.FS

// Migrations returns the table's migration files, for a tool of your own. They
// are in the folders "postgres" and "mysql". A released file never changes.
func Migrations() fs.FS {
	sub, _ := fs.Sub(files, "migrations") // fails only on an invalid path
	return sub
}

const (
	purgeEvery = time.Minute
	purgeBatch = 1000
)

// New returns a Store whose transactions run on db, with its options. It sends
// nothing. Until [Store.Close] it deletes expired keys once a minute.
func New[T any](db *retry.DB[T], cfg Config) (*Store[T], error) {
	if db == nil {
		return nil, errors.New("idempotent: the *retry.DB is nil")
	}
	table, err := schema.Table{Package: "idempotent", Default: "poolgate_idempotency", Files: Migrations()}.Named(cfg.Table)
	if err := errors.Join(err, txn.NotNegative("idempotent: Config.TTL", cfg.TTL)); err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	s := &Store[T]{
		db:         (*txn.DB[T])(db),
		ttl:        cmp.Or(cfg.TTL, 24*time.Hour),
		table:      table,
		statements: schema.ForEachFlavor(table, newStatements),
		gateKey:    fmt.Sprintf("idempotent %d\x00", storeCount.Add(1)),
		stop:       stop,
	}
	s.purging.Go(func() { s.purgeUntilClosed(ctx, cmp.Or(cfg.Logger, slog.Default())) })
	return s, nil
}

// Close stops the deleting of expired keys. It leaves the pool open.
func (s *Store[T]) Close() {
	s.stop()
	s.purging.Wait()
}

// Migrate creates the table or brings it up to date. Several processes may call
// it at once, and it changes nothing if the table is current.
func (s *Store[T]) Migrate(ctx context.Context) error { return schema.Migrate(ctx, s.db, s.table) }

// Purge deletes expired keys now, a thousand to a transaction, in the Batch
// class. It returns how many. Keys expire on time whether or not they are deleted.
func (s *Store[T]) Purge(ctx context.Context) (deleted int64, err error) {
	ctx = poolgate.WithOperation(poolgate.WithClass(txn.Outside(ctx), poolgate.Batch), "idempotent.purge")
	db := s.db.Background()
	for {
		var n int64
		err := db.Tx(ctx, func(ctx context.Context, tx txn.Open[T]) error {
			f, err := db.Driver().Flavor(ctx, tx.Querier())
			if err != nil {
				return err
			}
			n, err = tx.Querier().Exec(ctx, s.statements[f].purge)
			return err
		})
		if err != nil {
			return deleted, s.table.Explain(err)
		}
		if deleted += n; n < purgeBatch {
			return deleted, nil
		}
	}
}

func (s *Store[T]) purgeUntilClosed(ctx context.Context, logger *slog.Logger) {
	for txn.Sleep(ctx, purgeEvery) == nil {
		pass, cancel := context.WithTimeout(ctx, purgeEvery)
		_, err := s.Purge(pass)
		// A pass that is refused or runs out of time is finished by the next.
		if err != nil && pass.Err() == nil && !errors.Is(err, poolgate.ErrOverloaded) {
			logger.WarnContext(ctx, "poolgate: cannot delete expired idempotency keys", "error", err)
		}
		cancel()
	}
}
