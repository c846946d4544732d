package faults

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

var (
	soakFor  = flag.Duration("soak", 0, "go on with rounds of the soak's faults for this long")
	soakSeed = flag.Uint64("seed", 1, "seed of the soak's faults and load")
)

const (
	smallestPool, largestPool = 3, 8
	// Writes arrive on a clock, so that quick refusals count as much as the
	// work that they replace.
	writeEvery    = 25 * time.Millisecond
	writeDeadline = 2 * time.Second
	// A backend whose connection was reset lives until it next uses its socket,
	// and no client can see that. The cap has this long to hold again.
	linger = time.Second
)

type outcome uint8

const (
	unknown outcome = iota
	acknowledged
	refused
)

// soaker is one handle under load.
type soaker struct {
	*rig
	h     *Handle
	table string

	ceiling   atomic.Int64 // the cap that must hold now
	calmAt    atomic.Int64 // from when the server must show it too, in Unix nanoseconds
	impatient atomic.Bool  // callers hang up within milliseconds

	mu       sync.Mutex
	outcomes []outcome // by the id of the write
}

// write stores id in one of several ways. A refusal is returned only if it
// came before anything was sent.
func (s *soaker) write(ctx context.Context, id, way int) error {
	insert := "insert into " + s.table + " values (?)"
	switch way {
	case 0:
		return s.h.Exec(ctx, insert, id)
	case 1:
		if !s.db.IsMySQL() { // it has no RETURNING
			insert += " returning id"
		}
		_, err := s.h.Int(ctx, insert, id)
		if s.db.IsMySQL() && errors.Is(err, sql.ErrNoRows) {
			return nil
		}
		return err
	case 2:
		return s.h.Exec(ctx, fmt.Sprintf("insert into %s select %d from (%s) slept", s.table, id, s.Sleep(20*time.Millisecond)))
	}
	tx, err := s.h.Begin(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // fails after a commit
	if err := tx.Exec(ctx, insert, id); err != nil {
		return err
	}
	time.Sleep(10 * time.Millisecond)
	return tx.Commit()
}

func (s *soaker) load(ctx context.Context, random *rand.Rand) {
	var wg sync.WaitGroup
	defer wg.Wait()
	began := time.Now()
	for id := 0; ctx.Err() == nil; id++ {
		time.Sleep(time.Until(began.Add(time.Duration(id) * writeEvery)))
		way, hangUp := random.IntN(4), time.Duration(random.IntN(25))*time.Millisecond
		if patient := random.IntN(20) > 0; patient && !s.impatient.Load() {
			hangUp = time.Hour
		}
		s.mu.Lock()
		s.outcomes = append(s.outcomes, unknown)
		s.mu.Unlock()
		wg.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), writeDeadline)
			defer cancel()
			defer time.AfterFunc(hangUp, cancel).Stop()
			err := s.write(ctx, id, way)
			s.mu.Lock()
			defer s.mu.Unlock()
			if err == nil {
				s.outcomes[id] = acknowledged
			} else if errors.Is(err, poolgate.ErrOverloaded) {
				s.outcomes[id] = refused
			}
		})
		if id%20 == 0 { // a reader who leaves a long statement to be stopped
			wg.Go(func() {
				ctx, cancel := context.WithCancel(context.Background())
				defer time.AfterFunc(50*time.Millisecond, cancel).Stop()
				_, _ = s.h.Int(ctx, s.Sleep(400*time.Millisecond)) // cancelled or refused
				cancel()
			})
		}
	}
}

// watchCap compares the pool's own count, and the server's, with the cap.
func (s *soaker) watchCap(ctx context.Context, t *testing.T, backends func() (int, error)) (samples int) {
	for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
		calm := time.Now().UnixNano() >= s.calmAt.Load()
		ceiling, before := s.ceiling.Load(), s.h.Gate.Stats().Conns
		n, err := backends()
		after := s.h.Gate.Stats().Conns
		limit := int(max(ceiling, s.ceiling.Load()))
		if after.Open > limit {
			t.Errorf("%s: %+v; want at most %d open", s.Name, after, limit)
		}
		if err != nil || !calm || time.Now().UnixNano() < s.calmAt.Load() {
			continue
		}
		if samples++; n > limit+controls+max(before.WrittenOff, after.WrittenOff) {
			t.Errorf("%s: %d backends under a cap of %d; %+v", s.Name, n, limit, after)
		}
	}
	return samples
}

// fault disturbs every soaker of one server, and returns when it is over.
type fault func(t *testing.T, f family, all []*soaker, random *rand.Rand)

// breaking marks a fault that ends connections behind the pool's back.
func breaking(inject fault) fault {
	return func(t *testing.T, f family, all []*soaker, random *rand.Rand) {
		for _, s := range all {
			s.calmAt.Store(time.Now().Add(time.Hour).UnixNano())
		}
		inject(t, f, all, random)
		for _, s := range all {
			s.calmAt.Store(time.Now().Add(linger).UnixNano())
		}
	}
}

func upTo(random *rand.Rand, d time.Duration) time.Duration {
	return time.Duration(random.Int64N(int64(d)))
}

var soakFaults = map[string]fault{
	"restart": breaking(func(t *testing.T, f family, _ []*soaker, random *rand.Rand) {
		halt := f.server.Stop
		if random.IntN(2) == 0 {
			halt = f.server.Crash
		}
		Must(t, halt(t.Context()))
		Must(t, f.server.Start(t.Context()))
	}),
	"cut": breaking(func(_ *testing.T, _ family, all []*soaker, _ *rand.Rand) {
		for _, s := range all {
			s.relay.Cut()
		}
	}),
	"freeze": func(_ *testing.T, _ family, all []*soaker, random *rand.Rand) {
		total := random.IntN(2) == 0
		for _, s := range all {
			defer s.relay.Thaw()
			if total {
				s.relay.FreezeAll()
			} else {
				s.relay.Freeze()
			}
		}
		// Only a long soak has the time for slots to be written off.
		time.Sleep(500*time.Millisecond + upTo(random, min(6*time.Second, 500*time.Millisecond+*soakFor/20)))
	},
	"cancels": func(_ *testing.T, _ family, all []*soaker, random *rand.Rand) {
		for _, s := range all {
			s.impatient.Store(true)
			defer s.impatient.Store(false)
		}
		time.Sleep(upTo(random, time.Second))
	},
	"resize": func(t *testing.T, _ family, all []*soaker, random *rand.Rand) {
		size := smallestPool + random.IntN(largestPool-smallestPool+1)
		for _, s := range all {
			s.ceiling.Store(max(s.ceiling.Load(), int64(size)))
			Must(t, s.h.Gate.Resize(size))
		}
		for _, s := range all {
			testdb.Eventually(t, "the pool to shrink", func() bool { return s.h.Gate.Stats().Conns.Open <= size })
			s.ceiling.Store(int64(size))
		}
	},
}

// TestSoak mixes every fault under load. Faults last for at most a fifth of the
// time; how long recovery takes after each is up to the pool. TestMain checks
// that no goroutine is lost. It runs alone: beside the other tests a small
// machine has no CPU for its load, and the gate rightly sheds half of that.
func TestSoak(t *testing.T) {
	eachServer(t, func(t *testing.T, f family) {
		ctx, stop := context.WithCancel(t.Context())
		var wg sync.WaitGroup
		defer wg.Wait()
		defer stop()
		var all []*soaker
		for i, k := range f.kinds {
			s := &soaker{rig: rigOn(t, k, f.admin), table: fmt.Sprint("writes", i)}
			s.db.Exec(t, "create table "+s.table+" (id int)")
			backends := s.countBackends(t, s.asUser(t).User)
			s.h = s.open(t, poolgate.Config{MaxConns: largestPool, Conns: poolgate.ConnConfig{MaxLifetime: 20 * time.Second}})
			s.ceiling.Store(largestPool)
			all = append(all, s)
			wg.Go(func() { s.load(ctx, rand.New(rand.NewPCG(*soakSeed, uint64(i+1)))) })
			wg.Go(func() {
				if s.watchCap(ctx, t, backends) == 0 {
					t.Errorf("%s: the backends were never counted", k.Name)
				}
			})
		}

		time.Sleep(time.Second) // so that the first fault meets open connections
		random := rand.New(rand.NewPCG(*soakSeed, 0))
		names := slices.Sorted(maps.Keys(soakFaults))
		injected := 0
		for began := time.Now(); injected < len(names) || time.Since(began) < *soakFor && !t.Failed(); injected++ {
			if injected%len(names) == 0 {
				random.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
			}
			rest, name, from := upTo(random, 2*time.Second), names[injected%len(names)], time.Now()
			soakFaults[name](t, f, all, random)
			lasted := time.Since(from)
			t.Logf("%6.1fs: %s for %v", from.Sub(began).Seconds(), name, lasted.Round(time.Millisecond))
			time.Sleep(rest + 4*lasted)
		}
		stop()
		Must(t, resultWithin(writeDeadline+5*slack, start(func() error { wg.Wait(); return nil })))

		for _, s := range all {
			s.h.AwaitQuiet(t)
			testdb.Eventually(t, "every slot to work", func() bool { return pinAll(s.h, int(s.ceiling.Load())) == nil })
			stats := s.h.Gate.Stats()
			t.Logf("%s: refused %v, mean hold %v, limit %d; %+v", s.Name, stats.Refused, stats.Hold.Sum/time.Duration(stats.Admitted), stats.Limit, stats.Conns)
			s.h.Close()
		}
		f.admin.WaitBackends(t, 0)
		for _, s := range all {
			s.audit(t)
		}
	})
}

// countBackends returns a count of one user's sessions that does not dial each time.
func (s *soaker) countBackends(t *testing.T, user string) func() (int, error) {
	query := "select count(*) from pg_stat_activity where usename = ?"
	if s.Kind == MySQL {
		query = "select count(*) from information_schema.processlist where user = ?"
	}
	s.db.Observer.SetMaxIdleConns(len(Postgres))
	return func() (n int, err error) {
		err = s.db.Observer.QueryRowContext(t.Context(), s.Bind(query), user).Scan(&n)
		return n, err
	}
}

// audit compares the table, which has no unique constraint, with what the writers were told.
func (s *soaker) audit(t *testing.T) {
	rows, err := s.db.Observer.Query("select id from " + s.table)
	Must(t, err)
	defer rows.Close()
	stored := make([]int, len(s.outcomes))
	for rows.Next() {
		var id int
		Must(t, rows.Scan(&id))
		stored[id]++
	}
	Must(t, rows.Err())
	told := map[outcome]int{}
	for id, o := range s.outcomes {
		told[o]++
		if n := stored[id]; n > 1 || o == acknowledged && n == 0 || o == refused && n > 0 {
			t.Errorf("%s: write %d is stored %d times; acknowledged %v, refused %v", s.Name, id, n, o == acknowledged, o == refused)
		}
	}
	share := float64(told[acknowledged]) / float64(len(s.outcomes))
	t.Logf("%s, seed %d: %d writes, %.1f%% acknowledged, %d refused, %d failed",
		s.Name, *soakSeed, len(s.outcomes), 100*share, told[refused], told[unknown])
	if share < 0.7 {
		t.Errorf("%s: want at least 70%% acknowledged", s.Name)
	}
}
