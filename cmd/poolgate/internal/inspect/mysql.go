package inspect

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// InnoDB refreshes its tables of transactions and locks only once they have
// been left unread for 100 ms. A refresh stops all locking on the server, for a
// time that grows with the square of a lock's queue: half a second for a
// thousand, and twice as many overflow the tables. So a slow one is followed by
// a rest of several times its length, and past a thousand there is none.
const (
	innoDBRest      = 110 * time.Millisecond
	restsPerRefresh = 4
	mostRowWaits    = 1000
)

type mySQL struct {
	db             *sql.DB
	addr, database string
	timeout        time.Duration

	conn    *sql.Conn
	logins  int
	version string
	admin   bool
	rested  time.Time
	busyAt  map[uint64]time.Time // when each session was last seen in a statement
}

func newMySQL(config *mysql.Config, timeout time.Duration) (*mySQL, error) {
	config.Logger, config.ParseTime = &mysql.NopLogger{}, false
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, err
	}
	db := sql.OpenDB(connector)
	db.SetMaxIdleConns(0)
	return &mySQL{db: db, addr: config.Addr, database: config.DBName, timeout: timeout}, nil
}

func (m *mySQL) address() string { return m.addr }
func (m *mySQL) isMariaDB() bool { return strings.Contains(m.version, "MariaDB") }

func (m *mySQL) close() {
	m.drop()
	_ = m.db.Close() // it has no connection left
}

func (m *mySQL) drop() {
	if m.conn != nil {
		_ = m.conn.Close() // it is closed, error or not
		m.conn = nil
	}
}

var adminGrant = regexp.MustCompile(`^GRANT .*(ALL PRIVILEGES|SUPER|CONNECTION.ADMIN).* ON \*\.\*`)

func (m *mySQL) login(ctx context.Context) (err error) {
	if m.conn != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, m.timeout)
	defer cancel()
	if m.conn, err = m.db.Conn(ctx); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			m.drop()
		}
	}()
	m.logins++
	rows, err := m.query(ctx, "select version() as version")
	if err != nil {
		return err
	}
	m.version = first(rows)["version"]
	limit := fmt.Sprint("max_execution_time = ", m.timeout.Milliseconds())
	if m.isMariaDB() {
		limit = fmt.Sprintf("max_statement_time = %f", m.timeout.Seconds())
	}
	// InnoDB gives times in the system's zone.
	if _, err := m.query(ctx, "set session autocommit = 1, lock_wait_timeout = 1, time_zone = 'SYSTEM', group_concat_max_len = 1048576, "+limit); err != nil {
		return err
	}
	rows, err = m.query(ctx, "show grants")
	m.admin = false
	for _, r := range rows {
		for _, grant := range r {
			m.admin = m.admin || adminGrant.MatchString(grant)
		}
	}
	return err
}

// query gives the connection up after any error but the server's own.
func (m *mySQL) query(ctx context.Context, query string) ([]row, error) {
	if m.conn == nil {
		return nil, sql.ErrConnDone
	}
	ctx, cancel := context.WithTimeout(ctx, m.timeout+timeoutGrace)
	defer cancel()
	rows, err := scanAll(m.conn.QueryContext(ctx, query))
	if err != nil && dialect.MySQLNumber(err) == 0 {
		m.drop()
	}
	return rows, err
}

func scanAll(result *sql.Rows, err error) (rows []row, _ error) {
	if err != nil {
		return nil, err
	}
	defer result.Close()
	columns, err := result.Columns()
	if err != nil {
		return nil, err
	}
	values, targets := make([]sql.NullString, len(columns)), make([]any, len(columns))
	for i := range values {
		columns[i], targets[i] = strings.ToLower(columns[i]), &values[i]
	}
	for result.Next() {
		if err := result.Scan(targets...); err != nil {
			return nil, err
		}
		r := make(row, len(columns))
		for i, column := range columns {
			r[column] = values[i].String
		}
		rows = append(rows, r)
	}
	return rows, result.Err()
}

const (
	myStatus = `show %s status where variable_name in ('Connections', 'Threads_connected', 'Questions', 'Com_commit', 'Com_rollback',
		'Connection_errors_max_connections', 'Created_tmp_disk_tables', 'Sort_merge_passes', 'Innodb_buffer_pool_reads', 'Innodb_row_lock_current_waits')`
	myProcesses = `select id, user, host, db, command, state, left(info, 1024) as info, %s
		from information_schema.processlist where id <> connection_id()`
	myTransactions = `select trx_mysql_thread_id as id, trx_id, trx_state, trx_started, trx_requested_lock_id, trx_rows_locked, trx_autocommit_non_locking,
		timestampdiff(second, trx_started, now()) as in_tx from information_schema.innodb_trx`
	myConflicts = `select sum(count) as conflicts from information_schema.innodb_metrics where name in ('lock_deadlocks', 'lock_timeouts')`

	// MariaDB lists each lock that waits or is waited for as "transaction:place".
	// Its innodb_lock_waits has a row for every pair in a queue.
	mariaLocks = `select lock_id from information_schema.innodb_locks`
	// MySQL's blocking_thread_id is the session that made the lock's record. For a
	// row that was inserted, that is the first waiter, not the holder.
	myRowWaits = `select requesting_engine_transaction_id as waiter, group_concat(distinct blocking_engine_transaction_id) as blockers
		from performance_schema.data_lock_waits group by 1`
)

func (m *mySQL) processes() string {
	if m.isMariaDB() {
		return fmt.Sprintf(myProcesses, "time_ms / 1000 as seconds, query_id")
	}
	return fmt.Sprintf(myProcesses, "time as seconds")
}

func (m *mySQL) sample(ctx context.Context) (*Server, error) {
	if err := m.login(ctx); err != nil {
		return nil, err
	}
	version, _, _ := strings.Cut(m.version, "-")
	s := &Server{Product: "MySQL", Version: version, Addr: m.addr, Database: m.database, login: m.logins, MayCancel: m.admin, MayUseReserved: m.admin}
	if m.isMariaDB() {
		s.Product = "MariaDB"
	}
	select {
	case <-time.After(time.Until(m.rested)):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	var sets [4][]row
	for i, query := range []string{limitsQuery(dialect.MySQLSQL), fmt.Sprintf(myStatus, "global"), fmt.Sprintf(myStatus, "session"), m.processes()} {
		var err error
		if sets[i], err = m.query(ctx, query); err != nil {
			return nil, err
		}
	}
	s.setLimits(first(sets[0]))
	all, own := pivot(sets[1], "variable_name", "value"), pivot(sets[2], "variable_name", "value")
	others := func(name string) float64 { return all.float(name) - own.float(name) }
	s.Connections = all.int("threads_connected") - 1
	s.Totals = Totals{
		Connects: all.float("connections"), Completed: others("questions"), Commits: all.float("com_commit"), Rollbacks: all.float("com_rollback"),
		Refused: all.float("connection_errors_max_connections"), DiskReads: all.float("innodb_buffer_pool_reads"),
		Spills: others("created_tmp_disk_tables") + others("sort_merge_passes"),
	}
	sessions, byID := make([]*Backend, len(sets[3])), map[uint64]*Backend{}
	running := 0
	for i, r := range sets[3] {
		b := myBackend(r)
		if sessions[i], byID[b.ID] = b, b; b.State == Running {
			running++
		}
	}
	m.correctIdleness(ctx, byID)
	const erSpecificAccessDenied = 1227
	if waits := min(all.int("innodb_row_lock_current_waits"), running); waits > mostRowWaits {
		s.UnreadWaits = waits
		s.unseen = append(s.unseen, fmt.Sprintf("transactions, and which %d sessions wait for a row lock: reading so many would stall the server", waits))
	} else if err := m.addTransactions(ctx, s, byID); dialect.AccessDenied(err) || dialect.MySQLNumber(err) == erSpecificAccessDenied {
		s.unseen = append(s.unseen, "other users' sessions, transactions and locks, which need PROCESS")
	} else if err != nil {
		s.unseen = append(s.unseen, "transactions and row locks: "+explain(err))
	}
	m.addMetadataLocks(ctx, byID)
	s.addStandIns(sessions)
	s.finish(sessions)
	return s, nil
}

var (
	myLockState = regexp.MustCompile(`^(Waiting for .*lock|Waiting for table flush|User lock)$`)
	myInternal  = regexp.MustCompile(`^(Daemon|Binlog Dump.*|Slave_.*)$`)
)

func myBackend(r row) *Backend {
	b := &Backend{
		ID: r.id("id"), User: r["user"], Database: r["db"], Client: r["host"], Query: r["info"], InState: r.seconds("seconds"),
		State: Running, Wait: r["state"], txUnread: true, session: r["user"] + "@" + r["host"],
		// MySQL, unlike MariaDB, shows no number for a statement.
		statement: cmp.Or(r["query_id"], r["info"]),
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

func (m *mySQL) addTransactions(ctx context.Context, s *Server, byID map[uint64]*Backend) error {
	start := time.Now()
	transactions, err := m.query(ctx, myTransactions)
	rest := max(innoDBRest, restsPerRefresh*time.Since(start))
	defer func() { m.rested = time.Now().Add(rest) }()
	if err != nil {
		return err
	}
	for _, b := range byID {
		b.txUnread = false
	}
	waiters := map[string][]*Backend{} // by the key that the query for waits gives
	owners := map[uint64]uint64{}      // a transaction's session
	for _, r := range transactions {
		b := byID[r.id("id")]
		if b == nil {
			continue
		}
		b.tx, b.InTx, b.keepsLocks = r["trx_id"]+"/"+r["trx_started"], r.seconds("in_tx"), !r.bool("trx_autocommit_non_locking")
		if b.State == Idle {
			b.State = IdleInTx
		} else if r["trx_state"] == "LOCK WAIT" {
			key := r["trx_id"]
			if m.isMariaDB() {
				key = r["trx_requested_lock_id"]
			}
			b.State, b.Wait, waiters[key] = Locked, rowWait, append(waiters[key], b)
		}
		// MariaDB numbers every transaction that has not written 0, so one of
		// several cannot be told.
		if id := r.id("trx_id"); id != 0 || r.int("trx_rows_locked") > 0 && b.State != Locked {
			if _, taken := owners[id]; taken {
				owners[id] = unknownBlocker
			} else {
				owners[id] = b.ID
			}
		}
	}
	if len(waiters) > 0 {
		m.explainRowWaits(ctx, waiters, m.addRowWaits(ctx, waiters, owners))
	}
	conflicts, err := m.query(ctx, myConflicts)
	s.Totals.Conflicts = first(conflicts).float("conflicts")
	return err
}

// explainRowWaits gives a reason to the waiters for which addRowWaits, ending with err, found no blocker.
func (m *mySQL) explainRowWaits(ctx context.Context, waiters map[string][]*Backend, err error) {
	why := sync.OnceValue(func() string {
		switch {
		case !m.isMariaDB():
			return cmp.Or(m.whyUnlisted(ctx, err, false), "it has just let go, or is a prepared XA transaction, which XA RECOVER lists")
		case err != nil:
			return explain(err)
		}
		return "it is one of several transactions that have only read, or a prepared XA transaction, which XA RECOVER lists"
	})
	for _, queue := range waiters {
		for _, b := range queue {
			if len(b.blockers) == 0 {
				b.whyUnseen = why()
			}
		}
	}
}

func (m *mySQL) addRowWaits(ctx context.Context, waiters map[string][]*Backend, owners map[uint64]uint64) error {
	if !m.isMariaDB() {
		waits, err := m.query(ctx, myRowWaits)
		for _, r := range waits {
			var holders []uint64
			for _, tx := range r.ids("blockers") {
				if owner := owners[tx]; owner != unknownBlocker {
					holders = append(holders, owner)
				}
			}
			for _, b := range waiters[r["waiter"]] {
				b.waitFor(holders)
			}
		}
		return err
	}
	locks, err := m.query(ctx, mariaLocks)
	holders := map[string][]uint64{} // by place
	for _, r := range locks {
		tx, place, _ := strings.Cut(r["lock_id"], ":")
		if owner := owners[parseID(tx)]; owner != unknownBlocker && waiters[r["lock_id"]] == nil {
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
func (s *Server) addStandIns(sessions []*Backend) {
	for _, b := range sessions {
		if b.State != Locked || len(b.blockers) > 0 {
			continue
		}
		b.blockers = []uint64{unknownBlocker}
		note := "who holds a table or named lock: " + b.whyUnseen
		if b.Wait == rowWait {
			note = "who holds a row lock: " + b.whyUnseen
		}
		if !slices.Contains(s.unseen, note) {
			s.unseen = append(s.unseen, note)
		}
	}
}

// still checks the backend in a fresh sample. Idle ones may be hundreds, and need only their own row.
func (m *mySQL) still(ctx context.Context, stop Stop) (bool, error) {
	b := stop.Backend
	if !stop.WhileIdle {
		s, err := m.sample(ctx)
		return err == nil && slices.ContainsFunc(s.Backends, func(now *Backend) bool {
			return now.ID == b.ID && now.Still(stop.Ref, stop.How) && (stop.How == Terminate || now.Is(Running, Locked))
		}), err
	}
	if err := m.login(ctx); err != nil {
		return false, err
	}
	// MySQL counts whole seconds.
	least := max(b.InState, b.InState+Seconds(time.Since(b.at).Seconds())-1)
	rows, err := m.query(ctx, fmt.Sprint(m.processes(), " and id = ", b.ID))
	now := myBackend(first(rows))
	return now.session == b.session && now.State == Idle && now.InState >= least, err
}

// signal can name the statement itself on MariaDB.
func (m *mySQL) signal(ctx context.Context, stop Stop) (bool, error) {
	const noSuchThread, noSuchQuery = 1094, 1957
	if still, err := m.still(ctx, stop); !still {
		return false, err
	}
	b := stop.Backend
	kill := fmt.Sprint("kill connection ", b.ID)
	if stop.How == Cancel && m.isMariaDB() {
		kill = fmt.Sprint("kill query id ", parseID(b.statement))
	} else if stop.How == Cancel {
		kill = fmt.Sprint("kill query ", b.ID)
	}
	_, err := m.query(ctx, kill)
	if n := dialect.MySQLNumber(err); n == noSuchThread || n == noSuchQuery {
		return false, nil
	}
	return err == nil, err
}

func (m *mySQL) memory(ctx context.Context) (Memory, error) {
	if err := m.login(ctx); err != nil {
		return Memory{}, err
	}
	rows, err := m.query(ctx, `select @@global.sort_buffer_size + @@global.join_buffer_size + @@global.read_buffer_size
		+ @@global.read_rnd_buffer_size + least(@@global.tmp_table_size, @@global.max_heap_table_size) as bytes`)
	memory := Memory{PerStatement: uint64(first(rows).float("bytes"))}
	if err != nil {
		return memory, err
	}
	query := `select sum(current_number_of_bytes_used) / count(distinct thread_id) + @@thread_stack as bytes
		from performance_schema.memory_summary_by_thread_by_event_name join performance_schema.threads using (thread_id) where type = 'FOREGROUND'`
	if m.isMariaDB() {
		query = "select avg(memory_used) + @@thread_stack as bytes from information_schema.processlist"
	}
	rows, err = m.query(ctx, query)
	memory.PerBackend = uint64(max(0, first(rows).float("bytes")))
	return memory, err
}
