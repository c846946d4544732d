package handletest

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/lab/testdb"
)

// Log keeps what a gate logs, a line for each record.
type Log struct {
	mu    sync.Mutex
	lines []string
}

// Attach returns cfg with a logger that writes to l.
func (l *Log) Attach(cfg poolgate.Config) poolgate.Config {
	cfg.Logger = slog.New(slog.NewTextHandler(l, nil))
	return cfg
}

func (l *Log) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, string(line))
	return len(line), nil
}

// With returns the lines that have all of the parts.
func (l *Log) With(parts ...string) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.lines), func(line string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) })
	})
}

// Await waits for a line that has all of the parts.
func (l *Log) Await(t *testing.T, parts ...string) {
	t.Helper()
	defer func() {
		if t.Failed() {
			t.Logf("log: %s", l.With())
		}
	}()
	testdb.Within(t, 10*time.Second, fmt.Sprintf("a log line with %q", parts), func() bool { return len(l.With(parts...)) > 0 })
}

// At returns ctx, and stores the file and line of its own call as reports show them.
func At(ctx context.Context, site *string) context.Context {
	_, file, line, _ := runtime.Caller(1)
	*site = fmt.Sprintf("%s:%d)", file, line)
	return ctx
}
