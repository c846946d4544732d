package inspect

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/internal/pool/activity"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

const productPostgres = "PostgreSQL"

// pgSession speaks the simple protocol, which is all that PgBouncer's console
// knows, and which leaves nothing behind on a pooled backend.
type pgSession struct {
	config  *pgconn.Config
	timeout time.Duration
	conn    *pgconn.PgConn
	logins  int
}

func newPgSession(pool *pgxpool.Config, name string, timeout time.Duration) *pgSession {
	config := &pool.ConnConfig.Config
	config.RuntimeParams["application_name"] = "poolgate " + name
	return &pgSession{config: config, timeout: timeout}
}

func (s *pgSession) address() string {
	_, address := pgconn.NetworkAddress(s.config.Host, s.config.Port)
	return address
}

// exec returns the rows of each statement that has any to return.
func (s *pgSession) exec(ctx context.Context, sql string) (sets [][]activity.Row, err error) {
	if s.conn == nil || s.conn.IsClosed() {
		login, cancel := context.WithTimeout(ctx, s.timeout)
		defer cancel()
		if s.conn, err = pgconn.ConnectConfig(login, s.config); err != nil {
			return nil, err
		}
		s.logins++
	}
	ctx, cancel := context.WithTimeout(ctx, s.timeout+timeoutGrace)
	defer cancel()
	results := s.conn.Exec(ctx, sql)
	for results.NextResult() {
		result, rows := results.ResultReader(), []activity.Row{}
		fields := result.FieldDescriptions()
		for result.NextRow() {
			r := make(activity.Row, len(fields))
			for i, value := range result.Values() {
				r[fields[i].Name] = string(value)
			}
			rows = append(rows, r)
		}
		if _, err := result.Close(); err == nil && len(fields) > 0 {
			sets = append(sets, rows)
		}
	}
	return sets, results.Close()
}

func (s *pgSession) close() {
	if s.conn != nil {
		ctx, cancel := context.WithTimeout(context.Background(), s.timeout)
		defer cancel()
		_ = s.conn.Close(ctx) // it is closed, error or not
	}
}

type postgres struct {
	*pgSession
	commits float64 // our own
}

// query runs the statements as one transaction, which the settings do not outlive.
func (p *postgres) query(ctx context.Context, statements ...string) ([][]activity.Row, error) {
	sets, err := p.exec(ctx, fmt.Sprintf("set local statement_timeout = %d; set local search_path = pg_catalog; %s",
		p.timeout.Milliseconds(), strings.Join(statements, ";")))
	if err == nil && len(sets) != len(statements) {
		err = fmt.Errorf("got %d results for %d queries", len(sets), len(statements))
	}
	p.commits++
	return sets, err
}

// Columns that came with later versions are read through to_jsonb.
const (
	pgSelf = `select pg_backend_pid() as pid, current_database() as database, current_setting('server_version') as version,
		rolsuper or pg_has_role('pg_signal_backend', 'usage') as may_cancel,
		rolsuper or exists (select from pg_roles r where r.rolname = 'pg_use_reserved_connections' and pg_has_role(r.oid, 'usage')
			and current_setting('reserved_connections', true) <> '0') as may_use_reserved,
		(select count(*) from pg_prepared_statements where name not like 'PGBOUNCER%') as prepared
		from pg_roles where rolname = session_user`
	pgTotals = `select sum(xact_commit) as commits, sum(xact_rollback) as rollbacks, sum(deadlocks) as deadlocks,
		sum(temp_files) as spills, sum(blks_read) as reads, sum((to_jsonb(d) ->> 'sessions')::bigint) as sessions
		from pg_stat_database d`
)

func (p *postgres) sample(ctx context.Context) (*Server, error) {
	sets, err := p.query(ctx, pgSelf, limitsQuery(dialect.PostgresSQL), pgTotals, activity.PostgresQuery)
	if err != nil {
		return nil, err
	}
	self, totals := activity.First(sets[0]), activity.First(sets[2])
	version, _, _ := strings.Cut(self["version"], " ")
	commits := totals.Float("commits") - p.commits
	s := &Server{
		Product: productPostgres, Version: version, Addr: p.address(), Database: self["database"], login: p.logins,
		MayCancel: self.Bool("may_cancel"), MayUseReserved: self.Bool("may_use_reserved"),
		Pooled: self.ID("pid") != uint64(p.conn.PID()), Prepared: self.Int("prepared"),
		Totals: Totals{
			Connects: totals.Float("sessions"), Completed: commits, Commits: commits, Rollbacks: totals.Float("rollbacks"),
			Conflicts: totals.Float("deadlocks"), Spills: totals.Float("spills"), DiskReads: totals.Float("reads"),
		},
	}
	s.setLimits(activity.First(sets[1]))
	listing := activity.OfPostgres(sets[3])
	s.unseen = listing.Unseen
	s.finish(backendsOf(listing.Sessions))
	s.Connections = len(s.Backends)
	if totals["sessions"] == "" {
		s.unseen = append(s.unseen, "connections that come and go between samples: PostgreSQL counts them from version 14")
	}
	return s, nil
}

// signal checks and signals in one statement, which leaves the backend
// microseconds in which to move on.
func (p *postgres) signal(ctx context.Context, stop Stop) (bool, error) {
	b, how := stop.Backend, stop.How
	same := func(column, epoch string) string {
		return fmt.Sprintf(" and coalesce(extract(epoch from %s)::text, '') = '%s'", column, notNumeric.ReplaceAllString(epoch, ""))
	}
	query := fmt.Sprintf("select pg_%s_backend(pid) as sent from pg_stat_activity where pid = %d", how, b.ID) + same("backend_start", b.session)
	switch lock := b.lockOf(stop.Ref); {
	case how == Terminate && lock != "" && !stop.WhileIdle:
		query += fmt.Sprintf(" and exists (select from pg_locks l where l.pid = %d and granted and %s = '%s')", b.ID, activity.AdvisoryKey, notNumeric.ReplaceAllString(lock, ""))
	case how == Terminate && b.tx != "" && !stop.WhileIdle:
		query += same("xact_start", b.tx)
	default:
		query += same("xact_start", b.tx) + same("query_start", b.statement)
	}
	if how == Cancel {
		query += " and state = 'active'"
	}
	sets, err := p.query(ctx, query)
	if err != nil {
		return false, err
	}
	return activity.First(sets[0]).Bool("sent"), nil
}

var notNumeric = regexp.MustCompile(`[^\d.]`)

const (
	pgWorkMem = `select (select setting::bigint from pg_settings where name = 'work_mem') * 1024
			* coalesce(current_setting('hash_mem_multiplier', true)::float8, 1) as bytes,
		has_function_privilege('pg_read_file(text, bigint, bigint, boolean)', 'execute') and pg_has_role('pg_read_server_files', 'usage') as may_read`
	// In a container the cgroup's limit binds before the machine's memory does.
	pgHostMemory = `select pg_read_file('/proc/meminfo', 0, 8192, true) as meminfo,
		coalesce(pg_read_file('/sys/fs/cgroup/memory.max', 0, 64, true), pg_read_file('/sys/fs/cgroup/memory/memory.limit_in_bytes', 0, 64, true)) as cap,
		coalesce(pg_read_file('/sys/fs/cgroup/memory.stat', 0, 8192, true), pg_read_file('/sys/fs/cgroup/memory/memory.stat', 0, 8192, true)) as stat`
	pgProcesses = `select pg_read_file('/proc/' || pid || '/status', 0, 8192, true) as status
		from (select pid from pg_stat_activity where backend_type = 'client backend' order by backend_start limit 32) oldest`
)

// memory needs the right to read the server's files for all but the settings.
func (p *postgres) memory(ctx context.Context) (m Memory, err error) {
	sets, err := p.query(ctx, pgWorkMem)
	if err != nil {
		return m, err
	}
	m.PerStatement = uint64(activity.First(sets[0]).Float("bytes"))
	if !activity.First(sets[0]).Bool("may_read") {
		return m, nil
	}
	if sets, err = p.query(ctx, pgHostMemory, pgProcesses); err != nil {
		return m, err
	}
	const kB = 1024
	host := activity.First(sets[0])
	m.Free = kB * sumFields(host["meminfo"], "MemAvailable:")
	if limit := activity.ParseID(strings.TrimSpace(host["cap"])); limit > 0 {
		m.Free = min(m.Free, max(1, limit-min(limit, sumFields(host["stat"], "anon", "rss", "shmem"))))
	}
	var sum, n uint64
	for _, r := range sets[1] {
		if private := kB * sumFields(r["status"], "RssAnon:", "VmPTE:"); private > 0 {
			sum, n = sum+private, n+1
		}
	}
	m.PerBackend = sum / max(n, 1)
	return m, nil
}

// sumFields adds up the numbers that follow the names in a file of the kernel's.
func sumFields(text string, names ...string) (sum uint64) {
	words := strings.Fields(text)
	for _, name := range names {
		if i := slices.Index(words, name); i >= 0 && i+1 < len(words) {
			sum += activity.ParseID(words[i+1])
		}
	}
	return sum
}
