// Package testdb gives tests real databases on throwaway servers.
//
// Postgres and MySQL return a fresh database on a server that the whole test
// binary shares, so tests can run in parallel and each counts only its own
// backends. Tests that stop a server or change its settings take a private
// one. Everything is removed when the test, or the test binary, ends; no
// TestMain is needed.
//
// With POOLGATE_SERVERS=newest the servers are the newest PostgreSQL and, in
// place of MariaDB, MySQL. DB.IsMariaDB, DB.IsMySQL and DB.Major tell which a
// test has; server.IsMySQL tells before one is started.
//
// A server that is not installed skips the test, unless RequireEnv is set.
package testdb

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate/lab/server"
)

// RequireEnv names the variable that, when not empty, makes a missing server
// fail its tests. scripts/test sets it.
const RequireEnv = "POOLGATE_REQUIRE_SERVERS"

// patience bounds every wait. It is generous because it costs time only when
// a test is about to fail.
const patience = 30 * time.Second

var sharedSettings = server.Settings{"max_connections": "500"}

// The shared servers are never closed: they die with this process.
var (
	sharedPostgres = sync.OnceValues(func() (*server.Postgres, error) {
		return server.StartPostgres(context.Background(), sharedSettings)
	})
	sharedMySQL = sync.OnceValues(func() (*server.MariaDB, error) {
		return server.StartMariaDB(context.Background(), sharedSettings)
	})
)

// Postgres returns an empty database on the shared PostgreSQL server.
func Postgres(t testing.TB) *DB {
	t.Helper()
	s, err := sharedPostgres()
	started(t, err)
	return newDB(t, s.Endpoint, true)
}

// MySQL returns an empty database on the shared MariaDB or MySQL server.
func MySQL(t testing.TB) *DB {
	t.Helper()
	s, err := sharedMySQL()
	started(t, err)
	return newDB(t, s.Endpoint, true)
}

// PrivatePostgres returns an empty database on a server of the test's own.
func PrivatePostgres(t testing.TB, settings server.Settings) (*DB, *server.Postgres) {
	t.Helper()
	s, err := server.StartPostgres(t.Context(), settings)
	own(t, s, err)
	return newDB(t, s.Endpoint, false), s
}

// PrivateMySQL returns an empty database on a server of the test's own.
func PrivateMySQL(t testing.TB, settings server.Settings) (*DB, *server.MariaDB) {
	t.Helper()
	s, err := server.StartMariaDB(t.Context(), settings)
	own(t, s, err)
	return newDB(t, s.Endpoint, false), s
}

// Primary is a server that can start replicas of its own type, S.
type Primary[S any] interface {
	io.Closer
	Address() string
	StartReplica(context.Context) (S, error)
}

// Replica starts a replica of primary and returns its copy of db. A MariaDB or
// MySQL primary needs the setting "log_bin".
func Replica[S Primary[S]](t testing.TB, db *DB, primary S) (*DB, S) {
	t.Helper()
	s, err := primary.StartReplica(t.Context())
	own(t, s, err)
	e := db.Endpoint
	e.Addr = s.Address()
	return observe(t, e, false), s
}

// Missing ends a test that needs a program which is not installed: it skips,
// or fails if RequireEnv is set.
func Missing(t testing.TB, err error) {
	t.Helper()
	if os.Getenv(RequireEnv) != "" {
		t.Fatalf("%v; %s is set", err, RequireEnv)
	}
	t.Skip(err)
}

// Eventually waits until cond holds, and fails the test after 30 seconds. what
// completes the sentence "timed out waiting for ...".
func Eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	Within(t, patience, what, cond)
}

// Within is Eventually for a test whose promise is the limit itself.
func Within(t testing.TB, limit time.Duration, what string, cond func() bool) {
	t.Helper()
	deadline := time.Now().Add(limit)
	for !cond() {
		if time.Now().After(deadline) {
			t.Fatalf("timed out after %v waiting for %s", limit, what)
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// started ends the test unless a server's start succeeded.
func started(t testing.TB, err error) {
	t.Helper()
	if _, ok := errors.AsType[*server.NotInstalledError](err); ok {
		Missing(t, err)
	}
	must(t, err)
}

// own ties a server that was just started to the test.
func own(t testing.TB, s io.Closer, err error) {
	t.Helper()
	started(t, err)
	t.Cleanup(func() { must(t, s.Close()) })
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("testdb: %v", err)
	}
}
