package inspect

import (
	"context"
	"time"
)

const myIdleness = `select processlist_id as id, processlist_time - round(timer_wait / 1e12) as idle
	from performance_schema.threads join performance_schema.events_statements_current using (thread_id) where nesting_event_level = 0`

// correctIdleness takes the last statement out of each idle session's time.
// MySQL, unlike MariaDB, counts from when that statement began.
func (m *mySQL) correctIdleness(ctx context.Context, byID map[uint64]*Backend) {
	if m.isMariaDB() {
		return
	}
	// Without performance_schema, what earlier samples saw is the only bound.
	rows, _ := m.query(ctx, myIdleness)
	for _, r := range rows {
		if b := byID[r.id("id")]; b != nil && b.State == Idle {
			b.InState = min(b.InState, r.seconds("idle"))
		}
	}
	busyAt := map[uint64]time.Time{}
	for id, b := range byID {
		if b.State != Idle {
			busyAt[id] = time.Now()
		} else if at, seen := m.busyAt[id]; seen {
			busyAt[id], b.InState = at, min(b.InState, Seconds(time.Since(at).Seconds()))
		}
	}
	m.busyAt = busyAt
}
