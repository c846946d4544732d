package activity

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// Listing InnoDB's transactions stops all locking on the server, for a time that
// grows with the square of a lock's queue: half a second for a thousand, and
// twice as many overflow the tables. So past a thousand they are not listed.
const mostRowWaits = 1000

// Every instance of a service asks about the same queue, so each must stop far
// sooner. This many cost a twenty-fifth as much.
const mostRowWaitsUnasked = 200

const (
	// InnoDB gives times in the system's zone.
	myNow       = `convert_tz(now(), @@session.time_zone, 'SYSTEM')`
	myWaitCount = `show global status like 'Innodb_row_lock_current_waits'`
	myProcesses = `select id, user, host, db, command, state, left(info, 1024) as info, %s
		from information_schema.processlist where id <> connection_id()`
	myIdleness = `select processlist_id as id, processlist_time - round(timer_wait / 1e12) as idle
		from performance_schema.threads join performance_schema.events_statements_current using (thread_id) where nesting_event_level = 0`
	myTransactions = `select trx_mysql_thread_id as id, trx_id, trx_state, trx_started, trx_requested_lock_id, trx_rows_locked, trx_autocommit_non_locking,
		timestampdiff(second, trx_started, ` + myNow + `) as in_tx, timestampdiff(second, trx_wait_started, ` + myNow + `) as in_wait from information_schema.innodb_trx`

	// MariaDB lists each lock that waits or is waited for as "transaction:place".
	// Its innodb_lock_waits has a row for every pair in a queue.
	mariaLocks = `select lock_id from information_schema.innodb_locks`
	// MySQL's blocking_thread_id is the session that made the lock's record. For a
	// row that was inserted, that is the first waiter, not the holder.
	myRowWaits = `select /*+ SET_VAR(group_concat_max_len = 1048576) */
		requesting_engine_transaction_id as waiter, group_concat(distinct blocking_engine_transaction_id) as blockers
		from performance_schema.data_lock_waits group by 1`
)

// MySQL reads the sessions of MySQL or MariaDB. It changes no setting of its own session.
type MySQL struct {
	Query   Querier
	MariaDB bool
	// Unasked means that no person is asking, and that many others may be doing the same.
	Unasked bool
}

func (m MySQL) processes() string {
	if m.MariaDB {
		return fmt.Sprintf(myProcesses, "time_ms / 1000 as seconds, query_id")
	}
	return fmt.Sprintf(myProcesses, "time as seconds")
}

// Identify asks the server whether it is MariaDB.
func (m *MySQL) Identify(ctx context.Context) error {
	rows, err := m.Query(ctx, "select version() as version")
	m.MariaDB = IsMariaDB(First(rows)["version"])
	return err
}

// IsMariaDB reads a server's version.
func IsMariaDB(version string) bool { return strings.Contains(version, "MariaDB") }

// One returns a session without its transaction or locks. If it has ended, its Login matches none.
func (m MySQL) One(ctx context.Context, id uint64) (*Session, error) {
	rows, err := m.Query(ctx, fmt.Sprint(m.processes(), " and id = ", id))
	return mySession(First(rows)), err
}

// Application returns the program_name that a session gave at login, if our user may read that.
func (m MySQL) Application(ctx context.Context, id uint64) string {
	rows, _ := m.Query(ctx, fmt.Sprint(
		"select attr_value from performance_schema.session_connect_attrs where attr_name = 'program_name' and processlist_id = ", id))
	return First(rows)["attr_value"]
}

// Read fails only if it cannot list the sessions at all.
func (m MySQL) Read(ctx context.Context) (*Listing, error) {
	rows, err := m.Query(ctx, m.processes())
	if err != nil {
		return nil, err
	}
	l, running := &Listing{}, 0
	for _, r := range rows {
		b := mySession(r)
		if l.Sessions = append(l.Sessions, b); b.State == Running {
			running++
		}
	}
	waits, most := 0, mostRowWaits
	if m.Unasked {
		most = mostRowWaitsUnasked
	}
	if running > most {
		if rows, err = m.Query(ctx, myWaitCount); err != nil {
			return nil, err
		}
		waits = min(First(rows).Int("value"), running)
	}
	const erSpecificAccessDenied = 1227
	byID := l.ByID()
	m.correctIdleness(ctx, byID)
	if waits > most {
		l.UnreadWaits = waits
		l.TxUnseen = fmt.Sprintf("transactions, and which %d sessions wait for a row lock: reading so many would stall the server", waits)
	} else if err := m.addTransactions(ctx, l, byID); dialect.AccessDenied(err) || dialect.MySQLNumber(err) == erSpecificAccessDenied {
		l.TxDenied, l.TxUnseen = true, "other users' sessions, transactions and locks, which need PROCESS"
	} else if err != nil {
		l.TxUnseen = "transactions and row locks: " + Explain(err)
	}
	if l.TxUnseen != "" {
		l.Unseen = append(l.Unseen, l.TxUnseen)
	}
	m.addMetadataLocks(ctx, byID)
	l.addStandIns()
	return l, nil
}

// correctIdleness takes the last statement out of each idle session's time, if our user
// may read performance_schema. MySQL, unlike MariaDB, counts from when that statement began.
func (m MySQL) correctIdleness(ctx context.Context, byID map[uint64]*Session) {
	if m.MariaDB {
		return
	}
	rows, _ := m.Query(ctx, myIdleness)
	for _, r := range rows {
		if b := byID[r.ID("id")]; b != nil && b.State == Idle {
			b.InState = min(b.InState, r.seconds("idle"))
		}
	}
}

var (
	myLockState = regexp.MustCompile(`^(Waiting for .*lock|Waiting for table flush|User lock)$`)
	myInternal  = regexp.MustCompile(`^(Daemon|Binlog Dump.*|Slave_.*)$`)
)

func mySession(r Row) *Session {
	b := &Session{
		ID: r.ID("id"), User: r["user"], Database: r["db"], Client: r["host"], Query: r["info"], InState: r.seconds("seconds"),
		State: Running, Wait: r["state"], TxUnread: true, Login: r["user"] + "@" + r["host"],
		// MySQL, unlike MariaDB, shows no number for a statement.
		Statement: cmp.Or(r["query_id"], r["info"]),
	}
	switch {
	case myInternal.MatchString(r["command"]) || b.User == "system user":
		b.Internal = r["command"]
	case r["command"] == "Sleep":
		b.State = Idle
	case myLockState.MatchString(b.Wait):
		b.State, b.Wait = Locked, strings.TrimPrefix(b.Wait, "Waiting for ")
	}
	return b
}

func (m MySQL) addTransactions(ctx context.Context, l *Listing, byID map[uint64]*Session) error {
	start := time.Now()
	transactions, err := m.Query(ctx, myTransactions)
	if l.Refresh = time.Since(start); err != nil {
		return err
	}
	for _, b := range byID {
		b.TxUnread = false
	}
	waiters := map[string][]*Session{} // by the key that the query for waits gives
	owners := map[uint64]uint64{}      // a transaction's session
	for _, r := range transactions {
		b := byID[r.ID("id")]
		if b == nil {
			continue
		}
		b.Tx, b.InTx, b.KeepsLocks = r["trx_id"]+"/"+r["trx_started"], r.seconds("in_tx"), !r.Bool("trx_autocommit_non_locking")
		if b.State == Idle {
			b.State = IdleInTx
		} else if r["trx_state"] == "LOCK WAIT" {
			key := r["trx_id"]
			if m.MariaDB {
				key = r["trx_requested_lock_id"]
			}
			b.State, b.Wait, b.InRowWait, waiters[key] = Locked, RowWait, r.seconds("in_wait"), append(waiters[key], b)
		}
		// MariaDB numbers every transaction that has not written 0, so one of
		// several cannot be told.
		if id := r.ID("trx_id"); id != 0 || r.Int("trx_rows_locked") > 0 && b.State != Locked {
			if _, taken := owners[id]; taken {
				owners[id] = UnknownBlocker
			} else {
				owners[id] = b.ID
			}
		}
	}
	if len(waiters) > 0 {
		m.explainRowWaits(ctx, waiters, m.addRowWaits(ctx, waiters, owners))
	}
	return nil
}

// explainRowWaits gives a reason to the waiters for which addRowWaits, ending with err, found no blocker.
func (m MySQL) explainRowWaits(ctx context.Context, waiters map[string][]*Session, err error) {
	why := sync.OnceValue(func() string {
		switch {
		case !m.MariaDB:
			return cmp.Or(m.whyUnlisted(ctx, err, false), "it has just let go, or is a prepared XA transaction, which XA RECOVER lists")
		case err != nil:
			return Explain(err)
		}
		return "it is one of several transactions that have only read, or a prepared XA transaction, which XA RECOVER lists"
	})
	for _, queue := range waiters {
		for _, b := range queue {
			if len(b.Blockers) == 0 {
				b.WhyUnseen = why()
			}
		}
	}
}

func (m MySQL) addRowWaits(ctx context.Context, waiters map[string][]*Session, owners map[uint64]uint64) error {
	if !m.MariaDB {
		waits, err := m.Query(ctx, myRowWaits)
		for _, r := range waits {
			var holders []uint64
			for _, tx := range r.ids("blockers") {
				if owner := owners[tx]; owner != UnknownBlocker {
					holders = append(holders, owner)
				}
			}
			for _, b := range waiters[r["waiter"]] {
				b.waitFor(holders)
			}
		}
		return err
	}
	locks, err := m.Query(ctx, mariaLocks)
	holders := map[string][]uint64{} // by place
	for _, r := range locks {
		tx, place, _ := strings.Cut(r["lock_id"], ":")
		if owner := owners[ParseID(tx)]; owner != UnknownBlocker && waiters[r["lock_id"]] == nil {
			holders[place] = append(holders[place], owner)
		}
	}
	for lock, queue := range waiters {
		_, place, _ := strings.Cut(lock, ":")
		for _, b := range queue {
			b.waitFor(holders[place])
		}
	}
	return err
}

// addStandIns gives one to every waiter whose blocker is not known.
func (l *Listing) addStandIns() {
	for _, b := range l.Sessions {
		if b.State != Locked || len(b.Blockers) > 0 {
			continue
		}
		b.Blockers = []uint64{UnknownBlocker}
		note := "who holds a table or named lock: " + b.WhyUnseen
		if b.Wait == RowWait {
			note = "who holds a row lock: " + b.WhyUnseen
		}
		if !slices.Contains(l.Unseen, note) {
			l.Unseen = append(l.Unseen, note)
		}
	}
}
