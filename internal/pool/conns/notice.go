package conns

import (
	"cmp"
	"context"
	"database/sql/driver"
	"errors"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/poolgate/poolgate/internal/pool/dialect"
)

const (
	warnEvery   = time.Minute
	maxWarnings = 1000
)

// warnings remembers when each topic was last logged.
type warnings struct {
	mu   sync.Mutex
	last map[string]time.Time
}

func (w *warnings) due(topic string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.last) >= maxWarnings {
		maps.DeleteFunc(w.last, func(_ string, at time.Time) bool { return time.Since(at) >= warnEvery })
	}
	if at, seen := w.last[topic]; seen && time.Since(at) < warnEvery || len(w.last) >= maxWarnings {
		return false
	}
	if w.last == nil {
		w.last = map[string]time.Time{}
	}
	w.last[topic] = time.Now()
	return true
}

// Warn logs a message at most once a minute for each topic. It does so on a
// goroutine of its own, so that a slow logger holds up no work.
func (p *Pool) Warn(topic, message string, attrs ...slog.Attr) {
	if policy := p.policy.Load(); !policy.quiet && p.warned.due(topic) {
		go cmp.Or(policy.logger, slog.Default()).LogAttrs(context.Background(), slog.LevelWarn, message, attrs...)
	}
}

// Observe acts on what a statement's error says about the connection or its server.
// readOnly says that the statement's transaction was begun as read-only.
func (c *Conn) Observe(err error, readOnly bool) {
	if dialect.PgBouncerFailure(err) == dialect.FailureConnect {
		c.pool.poolerFailed(err)
	} else if c.pooled() && errors.Is(err, driver.ErrBadConn) {
		// lib/pq drops the text of a fatal error, so the next dial must find out.
		c.pool.poolerDown.Store(true)
	}
	if dialect.FailureOf(err) == dialect.FailureTimeout {
		c.timedOut()
	}
	switch dialect.KindOf(err) {
	case dialect.ReadOnly:
		// Only the server can say whether it or the session is read-only.
		if !readOnly && c.Dialect().ReadOnlyQuery != "" {
			c.suspect(maybeDemoted)
		}
	case dialect.PreparedMixup:
		c.pool.Warn("prepared", "poolgate: prepared statements are mixed up between sessions, as behind PgBouncer in transaction mode; "+
			"add default_query_exec_mode=exec to the DSN (binary_parameters=yes for lib/pq), or set max_prepared_statements in PgBouncer 1.21 or later")
	case dialect.Other, dialect.Cancelled, dialect.TxEnded, dialect.TxMayHaveEnded:
	}
}

func (c *Conn) timedOut() {
	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	if c.lease != nil {
		c.lease.TimedOut()
	}
}
