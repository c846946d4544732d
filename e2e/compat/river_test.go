package compat

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

type receipt struct{ Order int }

func (receipt) Kind() string { return "receipt" }

// startRiver starts a client that runs work for each job, and waits until it leads.
func startRiver(t *testing.T, db *testdb.DB, pool *pgxpool.Pool, work func(context.Context, *river.Job[receipt]) error) *river.Client[pgx.Tx] {
	driver, logger := riverpgxv5.New(pool), slog.New(slog.DiscardHandler)
	migrator, err := rivermigrate.New(driver, &rivermigrate.Config{Logger: logger})
	Must(t, err)
	_, err = migrator.Migrate(t.Context(), rivermigrate.DirectionUp, nil)
	Must(t, err)
	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(work))
	client, err := river.NewClient(driver, &river.Config{
		Logger: logger, Workers: workers, Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: 20}},
		// Only the listener can announce a job in time.
		FetchPollInterval: time.Hour,
	})
	Must(t, err)
	Must(t, client.Start(context.Background()))
	t.Cleanup(func() { Must(t, client.Stop(context.Background())) })
	testdb.Eventually(t, "a leader", func() bool { return db.Int(t, "select count(*) from river_leader") == 1 })
	return client
}

func awaitCompleted(t *testing.T, db *testdb.DB, jobs int) {
	t.Helper()
	testdb.Eventually(t, "every job to complete at its first attempt", func() bool {
		return db.Int(t, "select count(*) from river_job where state = 'completed' and attempt = 1") == jobs
	})
}

func TestRiversListenerIsCountedOutsideTheCap(t *testing.T) {
	t.Parallel()
	db, dsn := handletest.Pgx.NewDB(t)
	// A job runs beneath River's functions, so its own package needs an entry too.
	h := handletest.Pgx.Open(t, dsn, poolgate.Config{MaxConns: 1, Callers: map[string]poolgate.Class{
		"github.com/riverqueue/river": poolgate.Critical, "github.com/poolgate/poolgate/e2e/compat": poolgate.Batch,
	}})
	client := startRiver(t, db, h.Pgx, func(ctx context.Context, _ *river.Job[receipt]) error { return h.Pgx.Ping(ctx) })
	for round := range 2 {
		testdb.Eventually(t, "the listener", func() bool {
			return h.Gate.Stats().Conns.Hijacked == 1 && db.Backends(t) == 2 &&
				db.Int(t, "select count(*) from pg_stat_activity where datname = current_database() and query ilike 'listen%'") == 1
		})
		testdb.Eventually(t, "a job to be announced", func() bool {
			_, err := client.Insert(t.Context(), receipt{round}, nil)
			Must(t, err)
			time.Sleep(200 * time.Millisecond)
			return db.Int(t, "select count(*) from river_job where state = 'completed' and (args->>'Order')::int = $1", round) > 0
		})
		if round == 0 {
			db.Terminate(t)
			time.Sleep(100 * time.Millisecond)
		}
	}
	Must(t, client.Stop(t.Context()))
	awaitQuiet(t, h.Gate)
	testdb.Eventually(t, "the listener to be forgotten", func() bool { return h.Gate.Stats().Conns.Hijacked == 0 })
	if s := h.Gate.Stats().Classes; s[poolgate.Batch].Admitted < 2 || s[poolgate.Default].Admitted > 0 {
		t.Errorf("%d leases of the jobs' class and %d of none; want every call classed by its caller", s[poolgate.Batch].Admitted, s[poolgate.Default].Admitted)
	}
}

// overload offers ten times what a pool of the given size can serve, until ctx
// ends. It returns how many calls were made and how many succeeded.
func overload(ctx context.Context, pool *pgxpool.Pool, size int) (offered, served int64) {
	const hold, deadline = 200 * time.Millisecond, 20 * time.Second
	var wg sync.WaitGroup
	var succeeded atomic.Int64
	for began := time.Now(); ctx.Err() == nil; offered++ {
		time.Sleep(time.Until(began.Add(time.Duration(offered) * hold / time.Duration(10*size))))
		wg.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, deadline)
			defer cancel()
			if _, err := pool.Exec(ctx, "select pg_sleep($1)", hold.Seconds()); err == nil {
				succeeded.Add(1)
			}
		})
	}
	wg.Wait()
	return offered, succeeded.Load()
}

const riverPool = 5

// underOverload runs body while the pool has ten times its load, with a backlog
// that takes longer than River gives a leader to renew its term.
func underOverload(t *testing.T, pool *pgxpool.Pool, body func()) {
	ctx, stop := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer stop()
	wg.Go(func() {
		if offered, served := overload(ctx, pool, riverPool); served == 0 || served*5 > offered {
			t.Errorf("%d of %d calls served; want an overload that makes progress", served, offered)
		}
	})
	time.Sleep(time.Second)
	body()
}

const (
	leaderTerm    = "select (extract(epoch from elected_at) * 1e6)::bigint from river_leader"
	leaderExpires = "select coalesce(max(extract(epoch from expires_at))::bigint, 0) from river_leader"
)

func TestRiverKeepsItsLeaderAndCompletionsUnderTenfoldOverload(t *testing.T) {
	t.Parallel()
	const jobs = 200
	db, dsn := handletest.Pgx.NewDB(t)
	h := handletest.Pgx.Open(t, dsn, poolgate.Config{
		MaxConns: riverPool,
		Classes:  map[poolgate.Class]poolgate.ClassConfig{poolgate.Critical: {Reserve: 1}},
		Callers:  map[string]poolgate.Class{"github.com/riverqueue/river": poolgate.Critical},
	})
	var worked atomic.Int64
	client := startRiver(t, db, h.Pgx, func(context.Context, *river.Job[receipt]) error {
		worked.Add(1)
		return nil
	})
	term := db.Int(t, leaderTerm)

	underOverload(t, h.Pgx, func() {
		firstExpiry := int64(db.Int(t, leaderExpires))
		for range 10 {
			_, err := client.InsertMany(t.Context(), slices.Repeat([]river.InsertManyParams{{Args: receipt{}}}, jobs/10))
			Must(t, err)
			time.Sleep(300 * time.Millisecond)
		}
		// River announces at most one insert in its cooldown.
		db.Exec(t, `select pg_notify('public.river_insert', '{"queue":"default"}')`)
		awaitCompleted(t, db, jobs)
		for time.Now().Unix() <= firstExpiry {
			time.Sleep(250 * time.Millisecond)
			if now := time.Now().Unix(); int64(db.Int(t, leaderExpires)) < now {
				t.Fatal("the leader's term lapsed")
			}
		}
	})
	if now := db.Int(t, leaderTerm); now != term || worked.Load() != jobs {
		t.Errorf("term %d became %d, and %d jobs ran; want one term and %d jobs", term, now, worked.Load(), jobs)
	}
	if s := h.Gate.Stats().Classes[poolgate.Critical]; s.Admitted < 10 || len(s.Refused) > 0 || s.Expired > 0 {
		t.Errorf("River's class: admitted %d, refused %v, expired %d", s.Admitted, s.Refused, s.Expired)
	}
}

func TestPlainPoolCostsRiverItsLeaderUnderTenfoldOverload(t *testing.T) {
	t.Parallel()
	db, dsn := handletest.Pgx.NewDB(t)
	pool := handletest.Pgx.Plain(t, dsn, riverPool).Pgx
	startRiver(t, db, pool, func(context.Context, *river.Job[receipt]) error { return errors.New("no job was inserted") })
	underOverload(t, pool, func() {
		testdb.Eventually(t, "the leader's term to lapse", func() bool { return int64(db.Int(t, leaderExpires)) < time.Now().Unix() })
	})
}
