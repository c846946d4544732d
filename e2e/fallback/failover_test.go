package fallback_test

import (
	"context"
	"database/sql"
	"strings"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/fallback"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestPostgresFailover(t *testing.T) {
	t.Parallel()
	db, primary := testdb.PrivatePostgres(t, server.Settings{"wal_keep_size": "128MB", "wal_retrieve_retry_interval": "100ms"})
	k := sqlKit(&cluster{primary: db, onReplica: postgresOnReplica}, Gated[1])
	next, loyal := failOver(t, k, primary)

	// With this role, a standby need not meet a busy primary to be known to follow it.
	next.Exec(t, "GRANT pg_read_all_stats TO "+k.user.User)
	on := func(db *testdb.DB) dialect.QueryRow {
		pool := k.open(t, db).SQL
		return func(ctx context.Context, query string, dest ...any) error {
			return pool.QueryRowContext(ctx, query).Scan(dest...)
		}
	}
	written, err := dialect.PostgresSQL.PrimaryPosition(t.Context(), on(next))
	Must(t, err)
	standby := on(loyal)
	testdb.Eventually(t, "the standby to name the new timeline", func() bool {
		replayed, err := dialect.PostgresSQL.ReplicaPosition(t.Context(), standby)
		Must(t, err)
		return replayed.Covers(written)
	})
}

func TestMariaDBFailover(t *testing.T) {
	t.Parallel()
	// MariaDB's default is that a replica does not log what it applies.
	settings := server.Settings{"log_bin": "bin"}
	if !server.IsMySQL() {
		settings["log_slave_updates"] = "OFF"
	}
	db, primary := testdb.PrivateMySQL(t, settings)
	failOver(t, sqlKit(&cluster{primary: db, onReplica: mysqlOnReplica}, Gated[3]), primary)
}

type node[S any] interface {
	testdb.Primary[S]
	Start(context.Context) error
	Stop(context.Context) error
	Crash(context.Context) error
	Promote(context.Context) error
	Follow(ctx context.Context, addr string) error
}

// failOver promotes a replica that lacks the old primary's last commits. One
// other replica has those commits and stays with the old primary. A third
// follows the new one. It returns the new primary and that follower.
func failOver[S node[S]](t *testing.T, k kit[*sql.DB], old S) (next, loyal *testdb.DB) {
	ctx := t.Context()
	k.fill(t)
	next, promoted := testdb.Replica(t, k.primary, old)
	stray, _ := testdb.Replica(t, k.primary, old)
	loyal, follower := testdb.Replica(t, k.primary, old)
	address, _ := k.primary.Relay(t)
	primary := k.Open(t, k.dsn(t, address.Addr()), 2)
	watch := func(db *testdb.DB) *fallback.Reads[*sql.DB] {
		return k.start(t, primary, fallback.Replica[*sql.DB]{DB: k.open(t, db).SQL})
	}
	onStray, onLoyal := watch(stray), watch(loyal)
	for _, reads := range []*fallback.Reads[*sql.DB]{watch(next), onStray, onLoyal} {
		caughtUp(t, reads, 0)
	}

	// PostgreSQL writes to its log unasked. If the follower stopped last, it could
	// have a record that the promoted one lacks, and could then never follow it.
	Must(t, follower.Stop(ctx))
	Must(t, promoted.Stop(ctx))
	for range 20 {
		k.primary.Exec(t, "UPDATE prices SET cents = cents + 1 WHERE id = 1")
	}
	k.primary.Exec(t, "CREATE TABLE lost (id int PRIMARY KEY)")
	caughtUp(t, onStray, 0)
	k.expect(ctx, t, onStray, time.Hour, price{120, true})
	Must(t, old.Crash(ctx))
	Must(t, promoted.Start(ctx))
	Must(t, promoted.Promote(ctx))
	Must(t, address.Redirect(promoted.Address()))
	Must(t, follower.Start(ctx))
	Must(t, follower.Follow(ctx, promoted.Address()))

	// check covers the process that saw the failover, and one that starts now.
	check := func(when string, cents int) {
		t.Log(when)
		caughtUp(t, onLoyal, 0)
		k.expect(ctx, t, onLoyal, time.Hour, price{cents, true})
		for _, reads := range []*fallback.Reads[*sql.DB]{onStray, watch(stray)} {
			testdb.Eventually(t, "the stray replica to be out of use "+when, func() bool {
				err := reads.Status()[0].Err
				return err != nil && strings.HasPrefix(err.Error(), "fallback: the replica ")
			})
			k.expect(ctx, t, reads, time.Hour, price{cents, false})
		}
	}
	check("before the new primary writes", 100)
	next.Exec(t, "UPDATE prices SET cents = 500 WHERE id = 1")
	check("while the new primary's numbers are lower", 500)
	for range 40 {
		next.Exec(t, "UPDATE prices SET cents = cents + 1 WHERE id = 1")
	}
	next.Exec(t, "CREATE TABLE kept (id int PRIMARY KEY, other int UNIQUE)")
	check("once they are higher", 540)

	// The old primary comes back and takes writes, so the stray replica moves on
	// through the numbers that the new primary has used.
	Must(t, old.Start(ctx))
	for cents := 121; cents < 200; cents++ {
		k.primary.Exec(t, "UPDATE prices SET cents = cents + 1 WHERE id = 1")
		testdb.Eventually(t, "the stray replica to follow", func() bool {
			return stray.Int(t, "SELECT cents FROM prices WHERE id = 1") == cents
		})
		k.expect(ctx, t, onStray, time.Hour, price{540, false})
	}
	return next, loyal
}
