package compat

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/lab/testdb"
)

// sqlServers are the kinds of *sql.DB that reach a server.
var sqlServers = []handletest.Kind{handletest.PgxDB, handletest.Stdlib, handletest.Pq, handletest.MySQL}

// oneOfEachServer is enough where the driver plays no part.
var oneOfEachServer = []handletest.Kind{handletest.PgxDB, handletest.MySQL}

// sameAsPlain runs one program on a plain and on a gated handle, each with a
// database of its own. It must return the same record of what it saw, and
// leave no lease behind.
func sameAsPlain(t *testing.T, k handletest.Kind, program func(*sql.DB) []string) {
	t.Helper()
	const size = 3
	_, plainDSN := k.NewDB(t)
	want := program(k.Plain(t, plainDSN, size).DB)
	_, dsn := k.NewDB(t)
	h := k.Open(t, dsn, poolgate.Config{MaxConns: size})
	if got := program(h.DB); !slices.Equal(got, want) {
		t.Errorf("gated:\n%s\nplain:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
	awaitQuiet(t, h.Gate)
}

func awaitQuiet(t *testing.T, gate *poolgate.Gate) {
	t.Helper()
	testdb.Eventually(t, "every lease to end", func() bool { s := gate.Stats(); return s.Admitted > 0 && s.Running+s.Waiting == 0 })
}

// describe records an error with its type, which libraries assert.
func describe(t *testing.T, err error) string {
	t.Helper()
	if err == nil {
		t.Fatal("got no error")
	}
	return fmt.Sprintf("%T: %v", err, err)
}

// leaks receives a gate's log, and knows the lines that it must name.
type leaks struct {
	handletest.Log
	sites []string
}

func (l *leaks) config() poolgate.Config {
	return l.Attach(poolgate.Config{MaxConns: 4, LeakAfter: 200 * time.Millisecond})
}

// here returns a labelled context, and expects a report of the line it is called on.
func (l *leaks) here(t *testing.T) context.Context {
	_, file, line, _ := runtime.Caller(1)
	l.sites = append(l.sites, fmt.Sprintf("%s:%d)", file, line))
	return poolgate.WithLabels(t.Context(), slog.Int("order", len(l.sites)))
}

func (l *leaks) check(t *testing.T) {
	t.Helper()
	for i, site := range l.sites {
		l.Await(t, site, fmt.Sprint("labels.order=", i+1))
	}
}
