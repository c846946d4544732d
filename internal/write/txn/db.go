package txn

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
)

// Config has the fields of retry.Config, which explains them.
type Config struct {
	MaxAttempts   int
	BaseDelay     time.Duration
	MaxDelay      time.Duration
	CommitTimeout time.Duration
}

// Options has the fields of retry.Options, which explains them.
type Options struct {
	Isolation  sql.IsolationLevel
	ReadOnly   bool
	Idempotent bool
	Confirm    func(ctx context.Context) (committed bool, err error)
}

// Stats has the fields of retry.Stats, which explains them.
type Stats struct {
	Retries, Denied, Unknown uint64
}

// DB runs transactions on one pool.
type DB[T any] struct {
	driver Driver[T]
	opts   Options
	policy *policy
	// pool is the user's handle. Calls on the same one join.
	pool any
}

// policy is the part of a DB that does not depend on the driver.
type policy struct {
	Config
	gate   *poolgate.Gate // nil for a plain pool
	bucket *bucket

	retries, denied, unknowns atomic.Uint64
}

// New returns a DB on the driver of pool. The gate may be nil.
func New[T, P any](pool *P, driver Driver[T], gate *poolgate.Gate, cfg Config) (*DB[T], error) {
	err := errors.Join(
		NotNegative("retry: Config.MaxAttempts", cfg.MaxAttempts),
		NotNegative("retry: Config.BaseDelay", cfg.BaseDelay),
		NotNegative("retry: Config.MaxDelay", cfg.MaxDelay),
		NotNegative("retry: Config.CommitTimeout", cfg.CommitTimeout),
	)
	if err != nil {
		return nil, err
	}
	cfg.MaxAttempts = cmp.Or(cfg.MaxAttempts, 5)
	cfg.BaseDelay = cmp.Or(cfg.BaseDelay, 10*time.Millisecond)
	cfg.MaxDelay = cmp.Or(cfg.MaxDelay, max(time.Second, cfg.BaseDelay))
	cfg.CommitTimeout = cmp.Or(cfg.CommitTimeout, 30*time.Second)

	p := &policy{Config: cfg, gate: gate}
	if gate != nil {
		p.bucket = bucketOf(gate)
	} else {
		p.bucket = bucketOf(pool)
	}
	return &DB[T]{driver: driver, policy: p, pool: pool}, nil
}

// NotNegative checks one field of a config.
func NotNegative[N int | time.Duration](field string, n N) error {
	if n < 0 {
		return fmt.Errorf("%s is %v; want zero or more", field, n)
	}
	return nil
}

// InRange is NotNegative for a field that also has a limit.
func InRange[N int | time.Duration](field string, n, limit N) error {
	if n > limit {
		return fmt.Errorf("%s is %v; want at most %v", field, n, limit)
	}
	return NotNegative(field, n)
}

// With returns db with other options.
func (db *DB[T]) With(opts Options) *DB[T] {
	with := *db
	with.opts = opts
	return &with
}

// Background returns db for housekeeping that has a loop of its own. It makes
// one attempt at READ COMMITTED, and leaves the bucket and the stats alone.
func (db *DB[T]) Background() *DB[T] {
	background := db.With(Options{Isolation: sql.LevelReadCommitted})
	background.policy = &policy{Config: db.policy.Config, bucket: new(bucket)}
	background.policy.MaxAttempts = 1
	return background
}

// Driver returns the driver.
func (db *DB[T]) Driver() Driver[T] { return db.driver }

// Stats returns the totals so far.
func (db *DB[T]) Stats() Stats {
	p := db.policy
	return Stats{Retries: p.retries.Load(), Denied: p.denied.Load(), Unknown: p.unknowns.Load()}
}
