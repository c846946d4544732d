// Package fallback keeps reads working when the primary is busy: it sends them
// to replicas whose measured lag is within the caller's bound, and answers them
// from a cache. Nothing is served stale unless the caller asks for it.
package fallback

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/tags"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/write/txn"
)

// ErrNoReplica is the error of a class that has replicas of its own, when none
// of them is up and within the bound.
var ErrNoReplica = errors.New("fallback: no replica is up and fresh enough")

// Config lists the replicas. H is *sql.DB or *pgxpool.Pool.
type Config[H comparable] struct {
	Replicas []Replica[H]
	// ProbeEvery is how often lag is measured. A replica that keeps up shows up to
	// twice this lag, so a smaller bound may read the primary. Zero means 250 ms.
	ProbeEvery time.Duration
	// Logger hears when lag cannot be measured. Nil means slog.Default().
	Logger *slog.Logger
}

// Replica is one read-only copy of the primary.
type Replica[H comparable] struct {
	// Name appears in logs and in [Reads.Status]. Empty means "replica N".
	Name string
	// DB is a pool that leads to one server. Open it through a gate of its own
	// with a small MaxConns: that is the replica's cap, and a read which that
	// gate refuses moves on.
	DB H
	// Classes, if not empty, reserves the replica for these classes. Their reads
	// with a bound go nowhere else, not even to the primary.
	Classes []poolgate.Class
}

// Reads routes read-only work. It is safe for concurrent use.
type Reads[H comparable] struct {
	primary  H
	replicas []*replica[H]
	shared   []*replica[H]
	reserved map[poolgate.Class][]*replica[H]

	stop   context.CancelFunc
	probes sync.WaitGroup
}

type replica[H comparable] struct {
	Replica[H]
	lag
	running atomic.Int64
	reads   atomic.Uint64
}

// New returns Reads for database/sql on PostgreSQL, MySQL or MariaDB. It
// measures lag in the background until [Reads.Close]. A replica is not used
// before its first measurement.
func New(primary *sql.DB, cfg Config[*sql.DB]) (*Reads[*sql.DB], error) {
	return start(primary, cfg, nil, func(db *sql.DB) dialect.QueryRow {
		return func(ctx context.Context, query string, dest ...any) error {
			return db.QueryRowContext(ctx, query).Scan(dest...)
		}
	})
}

// NewPgx is [New] for a *pgxpool.Pool. Its type parameters are inferred; they
// spare other users of this package from compiling pgx.
func NewPgx[H interface {
	comparable
	QueryRow(ctx context.Context, query string, args ...any) R
}, R interface{ Scan(dest ...any) error }](primary H, cfg Config[H]) (*Reads[H], error) {
	return start(primary, cfg, dialect.PostgresSQL, func(pool H) dialect.QueryRow {
		return func(ctx context.Context, query string, dest ...any) error {
			return pool.QueryRow(ctx, query).Scan(dest...)
		}
	})
}

func start[H comparable](primary H, cfg Config[H], flavor *dialect.Flavor, query func(H) dialect.QueryRow) (*Reads[H], error) {
	var none H
	if primary == none {
		return nil, errors.New("fallback: the primary is nil")
	}
	if err := txn.NotNegative("fallback: Config.ProbeEvery", cfg.ProbeEvery); err != nil {
		return nil, err
	}
	r := &Reads[H]{primary: primary, reserved: map[poolgate.Class][]*replica[H]{}}
	m := &meter{
		every:   cmp.Or(cfg.ProbeEvery, 250*time.Millisecond),
		logger:  cmp.Or(cfg.Logger, slog.Default()),
		primary: endpoint{name: "primary", query: query(primary), flavor: flavor},
	}
	for i, given := range cfg.Replicas {
		if given.DB == none || given.DB == primary {
			return nil, fmt.Errorf("fallback: Config.Replicas[%d].DB is nil or the primary; want a pool on a replica", i)
		}
		rep := &replica[H]{Replica: given}
		rep.Name = cmp.Or(rep.Name, fmt.Sprint("replica ", i+1))
		r.replicas = append(r.replicas, rep)
		if len(rep.Classes) == 0 {
			r.shared = append(r.shared, rep)
		}
		for _, class := range rep.Classes {
			r.reserved[class] = append(r.reserved[class], rep)
		}
		m.add(endpoint{name: rep.Name, query: query(rep.DB), flavor: flavor}, &rep.lag)
	}
	ctx, stop := context.WithCancel(context.Background())
	r.stop = stop
	m.start(ctx, &r.probes)
	return r, nil
}

// Close stops measuring lag, after which the replicas age out of use. It leaves
// the pools open.
func (r *Reads[H]) Close() {
	r.stop()
	r.probes.Wait()
}

// Read runs fn on a pool that has everything which was committed more than
// maxAge before the call. It prefers the least busy replica that is known to,
// and otherwise uses the primary. A maxAge of zero always means the primary.
//
// If a replica refuses the read, cannot be reached or cancels it to keep up,
// fn runs again on the next pool. So fn must only read, and must start afresh
// each time. It joins no transaction.
func (r *Reads[H]) Read(ctx context.Context, maxAge time.Duration, fn func(ctx context.Context, db H) error) error {
	if err := txn.NotNegative("fallback: maxAge", maxAge); err != nil {
		return err
	}
	if maxAge == 0 {
		return fn(ctx, r.primary)
	}
	_, err := r.read(ctx, time.Now().Add(-maxAge), anywhere, fn)
	return err
}

// route says where a read may go.
type route int

const (
	anywhere route = iota
	primaryOnly
	replicasOnly
)

// read runs fn where everything committed before since is present. It returns
// the latest time for which that is known of the pool that answered.
func (r *Reads[H]) read(ctx context.Context, since time.Time, via route, fn func(context.Context, H) error) (asOf time.Time, err error) {
	if via != primaryOnly {
		candidates, reserved := r.reserved[classOf(ctx)]
		if !reserved {
			candidates = r.shared
		}
		err = ErrNoReplica
		var tried []*replica[H]
		for {
			rep, asOf := pick(candidates, tried, since)
			if rep == nil {
				break
			}
			if err = rep.run(ctx, fn); !movable(err) || ctx.Err() != nil {
				return asOf, err
			}
			tried = append(tried, rep)
		}
		if reserved || via == replicasOnly {
			return time.Time{}, err
		}
	}
	asOf = time.Now()
	return asOf, fn(ctx, r.primary)
}

func classOf(ctx context.Context) poolgate.Class {
	return cmp.Or(poolgate.Class(tags.From(ctx).Class), poolgate.Default)
}

// pick returns the least busy of the replicas that are fresh enough, or nil.
func pick[H comparable](candidates, tried []*replica[H], since time.Time) (best *replica[H], asOf time.Time) {
	if len(candidates) == 0 {
		return nil, asOf
	}
	first := rand.IntN(len(candidates)) // spreads ties
	for i := range candidates {
		rep := candidates[(first+i)%len(candidates)]
		m := rep.latest.Load()
		if m == nil || m.err != nil || m.asOf.Before(since) || slices.Contains(tried, rep) {
			continue
		}
		if best == nil || rep.running.Load() < best.running.Load() {
			best, asOf = rep, m.asOf
		}
	}
	return best, asOf
}

func (r *replica[H]) run(ctx context.Context, fn func(context.Context, H) error) error {
	r.reads.Add(1)
	r.running.Add(1)
	defer r.running.Add(-1)
	return fn(ctx, r.DB)
}

// movable reports whether another server could do better. A read that timed out
// stays where it is, so that one slow query does not load every server in turn.
func movable(err error) bool {
	if err == nil {
		return false
	}
	failure := dialect.FailureOf(err)
	return errors.Is(err, poolgate.ErrOverloaded) || dialect.LockedOut(err) ||
		failure != dialect.FailurePermanent && failure != dialect.FailureTimeout
}

// ReplicaStatus describes one replica.
type ReplicaStatus struct {
	Name string
	// Lag is how long ago the replica is known to have been complete. It grows by
	// itself while the primary cannot be asked. It is zero if Err is set.
	Lag time.Duration
	// Err says why the replica is out of use whatever the bound.
	Err error
	// Reads counts the reads sent to it.
	Reads uint64
}

// Status describes the replicas, in the order of the config. It sends nothing.
func (r *Reads[H]) Status() []ReplicaStatus {
	status := make([]ReplicaStatus, len(r.replicas))
	for i, rep := range r.replicas {
		status[i] = ReplicaStatus{Name: rep.Name, Reads: rep.reads.Load(), Err: errUnmeasured}
		if m := rep.latest.Load(); m != nil {
			if status[i].Err = m.err; m.err == nil {
				status[i].Lag = time.Since(m.asOf)
			}
		}
	}
	return status
}
