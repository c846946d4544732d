package fallback_test

import (
	"context"
	"math/rand/v2"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/fallback"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/internal/testkit/versus"
)

func BenchmarkReads(b *testing.B) {
	postgres := postgresCluster(b)
	postgres.primary.Exec(b, "INSERT INTO prices SELECT n, n FROM generate_series(3, 100000) n")
	b.Run("pgx", pgxKit(postgres, Gated[0]).bench)
	b.Run("stdlib", sqlKit(postgres, Gated[1]).bench)
	mariaDB := mariaDBCluster(b)
	mariaDB.primary.Exec(b, `INSERT INTO prices WITH RECURSIVE part AS (SELECT 0 n UNION ALL SELECT n + 1 FROM part WHERE n < 999)
		SELECT id, id FROM (SELECT 1000 * high.n + low.n + 1 id FROM part high, part low) ids WHERE id BETWEEN 3 AND 100000`)
	b.Run("mysql", sqlKit(mariaDB, Gated[3]).bench)
}

func (k kit[H]) bench(b *testing.B) {
	primary, replica := k.Open(b, k.dsn(b, k.primary.Addr), 4), k.handle(k.Open(b, k.dsn(b, k.replica.Addr), 4))
	reads := k.reads(b, primary, fallback.Replica[H]{DB: replica})
	query := "SELECT cents FROM prices WHERE id = $1"
	if k.Driver == "mysql" {
		query = "SELECT cents FROM prices WHERE id = ?"
	}
	load := func(ctx context.Context, db H, id int) (cents int, err error) {
		err = k.queryRow(ctx, db, query, id).Scan(&cents)
		return cents, err
	}
	for _, size := range []struct {
		name          string
		keys, callers int
	}{{"usual", 1000, 1}, {"large", 100_000, 80}} { // the cache holds 10,000
		read := func(ctx context.Context, db H) error { _, err := load(ctx, db, 1+rand.N(size.keys)); return err }
		on := func(db H) versus.Call { return func(ctx context.Context, _ int) error { return read(ctx, db) } }
		cache, err := fallback.NewCache(reads, fallback.CacheConfig{}, load)
		Must(b, err)
		get := func(keys int, maxAge time.Duration) versus.Call {
			return func(ctx context.Context, _ int) error {
				_, err := cache.Get(ctx, 1+rand.N(keys), fallback.Freshness{MaxAge: maxAge})
				return err
			}
		}
		b.Run(size.name+"/replica", func(b *testing.B) {
			versus.Run(b, size.callers, on(replica), func(ctx context.Context, _ int) error { return reads.Read(ctx, time.Minute, read) })
		})
		b.Run(size.name+"/miss", func(b *testing.B) { versus.Run(b, size.callers, on(k.handle(primary)), get(size.keys, 0)) })
		b.Run(size.name+"/hit", func(b *testing.B) { versus.Run(b, size.callers, on(k.handle(primary)), get(100, time.Hour)) })
	}
}
