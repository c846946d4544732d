package testdb

import (
	"sync"
	"testing"

	"github.com/poolgate/poolgate/lab/server"
)

var recycled struct {
	mu   sync.Mutex
	free []server.Endpoint
}

// RecycledPostgres is Postgres for a package with hundreds of tests, where
// making databases would take most of the time. The database may have served an
// earlier test: only its sessions and its public schema are sure to be new.
func RecycledPostgres(t testing.TB) *DB {
	t.Helper()
	s, err := sharedPostgres()
	started(t, err)
	var e server.Endpoint
	recycled.mu.Lock()
	if last := len(recycled.free) - 1; last >= 0 {
		e, recycled.free = recycled.free[last], recycled.free[:last]
	}
	recycled.mu.Unlock()
	if e.Database == "" {
		e = newDB(t, s.Endpoint, false).Endpoint
	}
	db := observe(t, e, true)
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		db.Terminate(t)
		db.Exec(t, "drop schema public cascade; create schema public")
		recycled.mu.Lock()
		defer recycled.mu.Unlock()
		recycled.free = append(recycled.free, e)
	})
	return db
}
