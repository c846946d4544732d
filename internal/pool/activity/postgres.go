package activity

import (
	"cmp"
	"net"
	"slices"
	"strings"
)

const (
	// AdvisoryKey names a row of pg_locks as Session.Holds does.
	AdvisoryKey = `case when locktype = 'advisory' then concat_ws('.', database, classid, objid, objsubid) end`
	// PostgresQuery lists the sessions. It needs pg_catalog first in the search path.
	//
	// pg_blocking_pids holds up the lock manager, and lists everyone ahead in a
	// queue. So it is called for the first eight waiters for each lock only, and
	// the eighth stands in for the rest.
	PostgresQuery = `with locks as (select *, (to_jsonb(l) ->> 'waitstart')::timestamptz as since, ` + AdvisoryKey + ` as advisory
				from pg_locks l where not granted or locktype = 'advisory'),
			held as (select pid, string_agg(advisory, ' ') as holds from locks where granted group by pid),
			waits as (select distinct on (pid) pid, since, advisory as wants, coalesce(nth_value(pid, 8) over queue, pid) as stand_in,
			locktype = 'relation' and mode in ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock') as barrier,
			case when locktype in ('transactionid', 'tuple') then 'row'
				when locktype = 'relation' and database = (select oid from pg_database where datname = current_database())
					then mode || ' on ' || relation::regclass
				else locktype end as lock
			from locks where not granted
			window queue as (partition by locktype, database, relation, page, tuple, virtualxid, transactionid::text, classid, objid, objsubid, mode
				order by since, pid))
		select a.pid, usename, datname, application_name, host(client_addr) as host, client_port, backend_type, rolsuper,
			state, query, wait_event_type, wait_event, lock, stand_in, wants, holds, barrier,
			case when stand_in = a.pid then array_to_string(pg_blocking_pids(a.pid), ',') end as blockers,
			extract(epoch from backend_start) as session, extract(epoch from xact_start) as tx, extract(epoch from query_start) as statement,
			extract(epoch from clock_timestamp() - xact_start) as in_tx, extract(epoch from clock_timestamp() - backend_start) as age,
			extract(epoch from clock_timestamp() - coalesce(since, case state when 'active' then query_start else state_change end)) as in_state
		from pg_stat_activity a left join waits using (pid) left join held using (pid) left join pg_roles r on r.oid = usesysid
		where a.pid <> pg_backend_pid()`
)

// OtherRoles is what an ordinary role cannot see on PostgreSQL.
const OtherRoles = "what other roles' sessions are doing: grant pg_monitor to this role, and keep track_activities on"

var pgStates = map[string]State{
	"active": Running, "fastpath function call": Running, "starting": Running, "idle": Idle,
	"idle in transaction": IdleInTx, "idle in transaction (aborted)": Aborted,
}

// OfPostgres reads the result of PostgresQuery.
func OfPostgres(rows []Row) *Listing {
	l, blockers := &Listing{}, Pivot(rows, "pid", "blockers")
	for _, r := range rows {
		l.Sessions = append(l.Sessions, pgSession(r, blockers.ids(r["stand_in"])))
	}
	if slices.ContainsFunc(l.Sessions, func(b *Session) bool {
		return b.Internal == "" && (b.State == Hidden || b.Query == "" && b.State == Locked)
	}) {
		l.Unseen = []string{OtherRoles}
	}
	return l
}

func pgSession(r Row, blockers []uint64) *Session {
	b := &Session{
		ID: r.ID("pid"), User: r["usename"], Database: r["datname"], Application: r["application_name"], Superuser: r.Bool("rolsuper"),
		State: cmp.Or(pgStates[r["state"]], Hidden), InState: r.seconds("in_state"), InTx: r.seconds("in_tx"), Age: r.seconds("age"),
		Login: r["session"], Tx: r["tx"], Statement: r["statement"], Holds: strings.Fields(r["holds"]),
		WhyUnseen: "it is a prepared transaction, which pg_prepared_xacts lists",
	}
	b.waitFor(blockers)
	if b.State != Hidden {
		b.Query = r["query"]
	}
	if r["host"] != "" {
		b.Client = net.JoinHostPort(r["host"], r["client_port"])
	}
	// The type of a hidden session is null, but only a client has a user and a database.
	if kind := r["backend_type"]; kind != "client backend" && (kind != "" || b.User == "" || b.Database == "") {
		b.Internal = cmp.Or(kind, "background worker")
	}
	switch {
	case len(b.Blockers) > 0:
		b.State, b.Wait, b.Wants, b.Barrier = Locked, r["lock"], r["wants"], r.Bool("barrier")
	case b.State == Running && r["wait_event"] != "":
		b.Wait = r["wait_event_type"] + ":" + r["wait_event"]
	}
	return b
}
