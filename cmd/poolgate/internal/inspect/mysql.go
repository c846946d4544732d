package inspect

import (
	"context"
	"database/sql"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/poolgate/poolgate/internal/pool/activity"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// InnoDB refreshes its tables of transactions and locks only once they have
// been left unread for 100 ms. A refresh stops all locking on the server, so a
// slow one is followed by a rest of several times its length.
const (
	innoDBRest      = 110 * time.Millisecond
	restsPerRefresh = 4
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
func (m *mySQL) isMariaDB() bool { return activity.IsMariaDB(m.version) }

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
	m.version = activity.First(rows)["version"]
	limit := fmt.Sprint("max_execution_time = ", m.timeout.Milliseconds())
	if m.isMariaDB() {
		limit = fmt.Sprintf("max_statement_time = %f", m.timeout.Seconds())
	}
	if _, err := m.query(ctx, "set session autocommit = 1, lock_wait_timeout = 1, "+limit); err != nil {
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
func (m *mySQL) query(ctx context.Context, query string) ([]activity.Row, error) {
	if m.conn == nil {
		return nil, sql.ErrConnDone
	}
	ctx, cancel := context.WithTimeout(ctx, m.timeout+timeoutGrace)
	defer cancel()
	rows, err := activity.ScanAll(m.conn.QueryContext(ctx, query)) //nolint:rowserrcheck // ScanAll does
	if err != nil && dialect.MySQLNumber(err) == 0 {
		m.drop()
	}
	return rows, err
}

const (
	myStatus = `show %s status where variable_name in ('Connections', 'Threads_connected', 'Questions', 'Com_commit', 'Com_rollback',
		'Connection_errors_max_connections', 'Created_tmp_disk_tables', 'Sort_merge_passes', 'Innodb_buffer_pool_reads')`
	myConflicts = `select sum(count) as conflicts from information_schema.innodb_metrics where name in ('lock_deadlocks', 'lock_timeouts')`
)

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
	var sets [3][]activity.Row
	for i, query := range []string{limitsQuery(dialect.MySQLSQL), fmt.Sprintf(myStatus, "global"), fmt.Sprintf(myStatus, "session")} {
		var err error
		if sets[i], err = m.query(ctx, query); err != nil {
			return nil, err
		}
	}
	s.setLimits(activity.First(sets[0]))
	all, own := activity.Pivot(sets[1], "variable_name", "value"), activity.Pivot(sets[2], "variable_name", "value")
	others := func(name string) float64 { return all.Float(name) - own.Float(name) }
	s.Connections = all.Int("threads_connected") - 1
	s.Totals = Totals{
		Connects: all.Float("connections"), Completed: others("questions"), Commits: all.Float("com_commit"), Rollbacks: all.Float("com_rollback"),
		Refused: all.Float("connection_errors_max_connections"), DiskReads: all.Float("innodb_buffer_pool_reads"),
		Spills: others("created_tmp_disk_tables") + others("sort_merge_passes"),
	}
	listing, err := m.reader().Read(ctx)
	if err != nil {
		return nil, err
	}
	if listing.Refresh > 0 {
		m.rested = time.Now().Add(max(innoDBRest, restsPerRefresh*listing.Refresh))
	}
	s.unseen, s.UnreadWaits = listing.Unseen, listing.UnreadWaits
	if listing.TxUnseen == "" {
		conflicts, err := m.query(ctx, myConflicts)
		if s.Totals.Conflicts = activity.First(conflicts).Float("conflicts"); err != nil {
			s.unseen = append(s.unseen, "deadlocks and lock timeouts: "+activity.Explain(err))
		}
	}
	backends := backendsOf(listing.Sessions)
	m.boundIdleness(backends)
	s.finish(backends)
	return s, nil
}

// boundIdleness goes by earlier samples, since without performance_schema
// MySQL's idle time includes the last statement.
func (m *mySQL) boundIdleness(backends []*Backend) {
	busyAt := map[uint64]time.Time{}
	for _, b := range backends {
		if !b.Is(Idle, IdleInTx) {
			busyAt[b.ID] = time.Now()
		} else if at, seen := m.busyAt[b.ID]; seen && !m.isMariaDB() {
			busyAt[b.ID], b.InState = at, min(b.InState, Seconds(time.Since(at).Seconds()))
		}
	}
	m.busyAt = busyAt
}

func (m *mySQL) reader() activity.MySQL {
	return activity.MySQL{Query: m.query, MariaDB: m.isMariaDB()}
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
	now, err := m.reader().One(ctx, b.ID)
	return now.Login == b.session && now.State == Idle && now.InState >= least.Duration(), err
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
		kill = fmt.Sprint("kill query id ", activity.ParseID(b.statement))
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
	memory := Memory{PerStatement: uint64(activity.First(rows).Float("bytes"))}
	if err != nil {
		return memory, err
	}
	query := `select sum(current_number_of_bytes_used) / count(distinct thread_id) + @@thread_stack as bytes
		from performance_schema.memory_summary_by_thread_by_event_name join performance_schema.threads using (thread_id) where type = 'FOREGROUND'`
	if m.isMariaDB() {
		query = "select avg(memory_used) + @@thread_stack as bytes from information_schema.processlist"
	}
	rows, err = m.query(ctx, query)
	memory.PerBackend = uint64(max(0, activity.First(rows).Float("bytes")))
	return memory, err
}
