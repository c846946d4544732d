package conns

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/gate"
)

// This file decides when to ask the server why leases are stuck, and logs the answer.

const (
	// The pause between inquiries doubles while leases stay stuck.
	firstPause, longestPause = time.Second, 16 * time.Second
	inquiryTimeout           = 5 * time.Second
)

// inquiries paces a pool's inquiries. Only upkeep uses it, but for asking.
type inquiries struct {
	asking    atomic.Bool
	sighted   time.Duration // when leases were last seen stuck
	pause     time.Duration
	notBefore time.Duration
}

// due is called whenever leases are seen stuck. One sighting is not enough,
// since a stall of the whole process makes every statement look old.
func (q *inquiries) due(now time.Duration) bool {
	gap, first := now-q.sighted, q.sighted == 0
	if q.sighted = now; first || gap > 2*firstPause {
		if first || gap > longestPause { // trouble that comes and goes is still the same trouble
			q.pause, q.notBefore = firstPause, 0
		}
		q.notBefore = max(q.notBefore, now+tick/2)
		return false
	}
	if now < q.notBefore || !q.asking.CompareAndSwap(false, true) {
		return false
	}
	// Instances that asked in step would keep InnoDB from refreshing its answer.
	q.notBefore = now + q.pause + rand.N(q.pause/4)
	q.pause = min(2*q.pause, longestPause)
	return true
}

// longestKept keeps an idle connection from holding on to the whole of a bulk insert. Far less is ever shown.
const longestKept = 8 << 10

// statement is the latest SQL of a holder.
type statement struct {
	lease *gate.Lease
	sql   string
}

// Sending notes the SQL that a holder is about to send, which is empty if it is not known.
func (c *Conn) Sending(lease *gate.Lease, sql string) {
	if len(sql) > longestKept {
		sql = strings.Clone(sql[:longestKept])
	}
	c.mu.Lock()
	c.statement = statement{lease, sql}
	c.mu.Unlock()
}

func (c *Conn) statementOf(lease *gate.Lease) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.statement.lease != lease {
		return ""
	}
	return c.statement.sql
}

// suspect is a stuck lease and its connection.
type suspect struct {
	gate.Stuck
	conn *Conn
}

// inquire starts an inquiry if one is due and some of the leases are the pool's own.
func (p *Pool) inquire(stuck []gate.Stuck, held map[*Conn]*gate.Lease) {
	if len(stuck) == 0 || p.policy.Load().quiet || p.Closed() {
		return
	}
	lent := map[*gate.Lease]*Conn{}
	for c, lease := range held {
		lent[lease] = c
	}
	var suspects []suspect
	for _, s := range stuck {
		if c := lent[s.Lease]; c != nil && c.Dialect().Remote {
			suspects = append(suspects, suspect{s, c})
		}
	}
	if len(suspects) == 0 || !p.inquiries.due(p.now()) {
		return
	}
	go func() {
		defer p.inquiries.asking.Store(false)
		ctx, cancel := context.WithTimeout(p.dialCtx, inquiryTimeout)
		defer cancel()
		if causes := p.findCauses(ctx, suspects); !p.Closed() {
			p.engine.Explain(causes)
			p.report(suspects, causes)
		}
	}()
}

// report logs the oldest lease among those whose cause is best known.
func (p *Pool) report(suspects []suspect, causes map[gate.Stuck]gate.Cause) {
	var shown gate.Stuck
	best := -1
	for _, s := range suspects {
		if cause, ok := causes[s.Stuck]; ok && known(cause) > best {
			shown, best = s.Stuck, known(cause)
		}
	}
	if best < 0 {
		return
	}
	cause, operation := causes[shown], shown.Lease.Operation()
	message, blocker := "poolgate: a statement is stuck", cmp.Or(cause.Blocker, &gate.Blocker{})
	if cause.Lock != "" {
		message += " behind a lock"
	} else if cause.Unseen == "" {
		message = "poolgate: a statement is slow, and the server shows no wait for a lock"
	}
	attrs := []slog.Attr{
		slog.String("operation", operation), slog.String("site", shown.Lease.Site()), slog.String("statement", cause.Statement),
		slog.Duration("waited", shown.For.Round(time.Millisecond)), slog.Int("stuck", len(suspects)),
		unlessZero("lock", cause.Lock),
		slog.GroupAttrs("blocker",
			unlessZero("id", blocker.ID), unlessZero("user", blocker.User), unlessZero("application", blocker.Application),
			unlessZero("state", blocker.State), unlessZero("tx_age", blocker.TxAge.Round(time.Millisecond)),
			unlessZero("own_lease", blocker.Site != ""), unlessZero("operation", blocker.Operation), unlessZero("site", blocker.Site)),
		unlessZero("unseen", cause.Unseen),
	}
	p.Warn(fmt.Sprintf("stuck %q %q %d", operation, cause.Lock, blocker.ID), message, attrs...)
}

func known(cause gate.Cause) int {
	switch {
	case cause.Blocker != nil:
		return 2
	case cause.Lock != "":
		return 1
	}
	return 0
}

// unlessZero returns an attribute that handlers leave out, for a zero value.
func unlessZero[V comparable](key string, value V) slog.Attr {
	var zero V
	if value == zero {
		return slog.Attr{}
	}
	return slog.Any(key, value)
}
