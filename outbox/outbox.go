// Package outbox sends a message exactly if a transaction commits. The message
// is written in that transaction, and relays then deliver it at least once, in
// order for each key.
package outbox

import (
	"cmp"
	"context"
	"embed"
	"errors"
	"io/fs"
	"log/slog"
	"time"

	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/write/schema"
	"github.com/poolgate/poolgate/internal/write/txn"
	"github.com/poolgate/poolgate/retry"
)

// Config describes an [Outbox] and its relays. Its zero values are good defaults.
type Config struct {
	// Table names the table. Empty means "poolgate_outbox".
	Table string
	// Concurrency caps the deliveries that one relay has under way. Zero means 32.
	Concurrency int
	// Timeout limits one delivery. The messages of a relay that dies pass to
	// another after twice as long. Zero means 30 seconds.
	Timeout time.Duration
	// PollEvery is how often an idle relay looks for messages. Those added in a
	// [retry.DB.Tx] through the same Outbox wake it at once. Zero means one second.
	PollEvery time.Duration
	// MaxAttempts is how many deliveries fail before a message becomes a dead
	// letter. Zero means 30, which by default take about two hours.
	MaxAttempts int
	// BaseDelay is the longest wait before the second attempt. It doubles with
	// each attempt, and the wait is a random time below it. Zero means one second.
	BaseDelay time.Duration
	// MaxDelay is where the doubling stops. Zero means ten minutes.
	MaxDelay time.Duration
	// SkipDeadLetters lets later messages overtake a dead letter with their key.
	// By default they wait until it is requeued or discarded.
	SkipDeadLetters bool
	// Logger hears of failed deliveries, dead letters and database errors. Nil
	// means slog.Default().
	Logger *slog.Logger
}

// Outbox holds the messages of transactions of type T. It is safe for
// concurrent use, and has nothing to close.
type Outbox[T any] struct {
	db         *txn.DB[T]
	cfg        Config
	table      schema.Table
	statements map[*dialect.Flavor]*statements

	// added wakes an idle relay, and wake sends to it.
	added chan struct{}
	wake  func()
}

//go:embed migrations
var files embed.FS

// Migrations returns the tables' migration files, for a tool of your own. They
// are in the folders "postgres" and "mysql". A released file never changes.
func Migrations() fs.FS {
	sub, _ := fs.Sub(files, "migrations") // fails only on an invalid path
	return sub
}

// New returns an Outbox in the database of db. It sends nothing.
func New[T any](db *retry.DB[T], cfg Config) (*Outbox[T], error) {
	if db == nil {
		return nil, errors.New("outbox: the *retry.DB is nil")
	}
	table, err := schema.Table{Package: "outbox", Default: "poolgate_outbox", Files: Migrations()}.Named(cfg.Table)
	if err := errors.Join(err, cfg.validate()); err != nil {
		return nil, err
	}
	cfg.Concurrency = cmp.Or(cfg.Concurrency, 32)
	cfg.Timeout = cmp.Or(cfg.Timeout, 30*time.Second)
	cfg.PollEvery = cmp.Or(cfg.PollEvery, time.Second)
	cfg.MaxAttempts = cmp.Or(cfg.MaxAttempts, 30)
	cfg.BaseDelay = cmp.Or(cfg.BaseDelay, time.Second)
	cfg.MaxDelay = cmp.Or(cfg.MaxDelay, max(10*time.Minute, cfg.BaseDelay))
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())

	added := make(chan struct{}, 1)
	return &Outbox[T]{
		db:    (*txn.DB[T])(db).Background(),
		cfg:   cfg,
		table: table,
		statements: schema.ForEachFlavor(table, func(t schema.Table, f *dialect.Flavor) *statements {
			return newStatements(t, f, cfg.SkipDeadLetters)
		}),
		added: added,
		wake: func() {
			select {
			case added <- struct{}{}:
			default:
			}
		},
	}, nil
}

func (c Config) validate() error {
	return errors.Join(
		txn.InRange("outbox: Config.Concurrency", c.Concurrency, 10_000),
		txn.InRange("outbox: Config.Timeout", c.Timeout, 24*time.Hour),
		txn.NotNegative("outbox: Config.PollEvery", c.PollEvery),
		txn.NotNegative("outbox: Config.MaxAttempts", c.MaxAttempts),
		txn.NotNegative("outbox: Config.BaseDelay", c.BaseDelay),
		txn.NotNegative("outbox: Config.MaxDelay", c.MaxDelay),
	)
}

// Migrate creates the tables or brings them up to date. Several processes may
// call it at once, and it changes nothing if the tables are current.
func (o *Outbox[T]) Migrate(ctx context.Context) error { return schema.Migrate(ctx, o.db, o.table) }

// on returns the outbox's statements on q.
func (o *Outbox[T]) on(ctx context.Context, q txn.Querier) (store, error) {
	f, err := o.db.Driver().Flavor(ctx, q)
	return store{Querier: q, flavor: f, sql: o.statements[f]}, err
}

// inTx runs fn in one transaction of the outbox's own.
func (o *Outbox[T]) inTx(ctx context.Context, fn func(context.Context, store) error) error {
	return o.table.Explain(o.db.Tx(ctx, func(ctx context.Context, tx txn.Open[T]) error {
		s, err := o.on(ctx, tx.Querier())
		if err != nil {
			return err
		}
		return fn(ctx, s)
	}))
}
