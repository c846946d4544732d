package activity

import (
	"context"
	"regexp"
	"slices"
	"strings"

	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// This file finds who holds up whom on MySQL's and MariaDB's metadata locks: those
// on tables, on the whole server and on names. The servers list the locks but not
// the waits, which follow from the rules in their sql/mdl.cc.

const (
	engineWait = "table level lock"
	namedLock  = "USER LEVEL LOCK"

	myMetadataLocks = `select processlist_id as id, object_type, object_schema, object_name, lock_type, lock_status
		from performance_schema.metadata_locks join performance_schema.threads on thread_id = owner_thread_id
		where lock_status in ('GRANTED', 'PENDING')`
	// While nobody waits, only the locks that may belong to a session are of use.
	myRareLocks = ` and lock_type not in ('SHARED_READ', 'SHARED_WRITE', 'INTENTION_EXCLUSIVE')`
)

// mode is a type of lock, by the short name that the servers' source gives it.
// MariaDB's backup locks, which stand for the whole server, keep their own.
type mode string

var modes = map[string]mode{
	"INTENTION_EXCLUSIVE": "IX", "SHARED": "S", "SHARED_HIGH_PRIO": "SH", "SHARED_READ": "SR", "SHARED_WRITE": "SW", "SHARED_WRITE_LOW_PRIO": "SW",
	"SHARED_UPGRADABLE": "SU", "SHARED_READ_ONLY": "SRO", "SHARED_NO_WRITE": "SNW", "SHARED_NO_READ_WRITE": "SNRW", "EXCLUSIVE": "X",
}

// rule says which modes a request waits for: when another session has one, and
// when another merely asks for one.
type rule struct {
	granted, pending []mode
	barrier          bool
}

func list(names string) (all []mode) {
	for name := range strings.FieldsSeq(names) {
		all = append(all, mode(name))
	}
	return all
}

func yields(to string) rule             { return rule{granted: list(to), pending: list(to)} }
func bars(granted, pending string) rule { return rule{list(granted), list(pending), true} }

var rules = map[mode]rule{
	"IX":   yields("S X"),
	"S":    {granted: list("IX X"), pending: list("X")},
	"SH":   {granted: list("X")},
	"SR":   yields("SNRW X"),
	"SW":   {granted: list("SRO SNW SNRW X"), pending: list("SNW SNRW X")},
	"SU":   bars("SU SNW SNRW X", "X"),
	"SRO":  bars("SW SNRW X", "SW SNRW X"),
	"SNW":  bars("SW SU SNW SNRW X", "X"),
	"SNRW": bars("SR SW SU SRO SNW SNRW X", "X"),
	"X":    bars("IX S SH SR SW SU SRO SNW SNRW X", ""),

	"START":       {granted: list("START FLUSH WAIT_FLUSH WAIT_DDL WAIT_COMMIT BLOCK_DDL")},
	"WAIT_FLUSH":  bars("START DML", ""),
	"WAIT_DDL":    bars("START DML DDL", ""),
	"WAIT_COMMIT": bars("START DML SYS_DML DDL COMMIT", ""),
	"FTWRL1":      bars("DML TRANS_DML SYS_DML DDL ALTER_COPY", ""),
	"FTWRL2":      bars("DML TRANS_DML SYS_DML DDL ALTER_COPY COMMIT", ""),
	"BLOCK_DDL":   {granted: list("START FLUSH WAIT_FLUSH WAIT_DDL WAIT_COMMIT BLOCK_DDL DDL")},
	"DML":         yields("FLUSH WAIT_FLUSH WAIT_DDL WAIT_COMMIT FTWRL1 FTWRL2"),
	"TRANS_DML":   yields("FTWRL1 FTWRL2"),
	"SYS_DML":     yields("WAIT_COMMIT FTWRL1 FTWRL2"),
	"DDL":         yields("WAIT_DDL WAIT_COMMIT FTWRL1 FTWRL2 BLOCK_DDL"),
	"ALTER_COPY":  yields("FTWRL1 FTWRL2"),
	"COMMIT":      yields("WAIT_COMMIT FTWRL2"),
}

// sessionModes are those of LOCK TABLES and of backups.
var sessionModes = list("SRO SNRW START FLUSH WAIT_FLUSH WAIT_DDL WAIT_COMMIT FTWRL1 FTWRL2 BLOCK_DDL")

// claim is a lock that some session has or asks for.
type claim struct {
	kind, name string
	mode       mode
	pending    bool
}

func claimOf(r Row) claim {
	c := claim{kind: r["object_type"], name: r["object_schema"] + "." + r["object_name"], mode: modes[r["lock_type"]], pending: r["lock_status"] == "PENDING"}
	if _, backup, ok := strings.Cut(r["lock_type"], "BACKUP_"); ok {
		c.mode = mode(backup)
	}
	return c
}

func (c claim) object() string { return c.kind + " " + c.name }

// stopsServer is true of the locks with which MySQL stops all writes or all DDL.
func (c claim) stopsServer() bool {
	return c.mode == "S" && slices.Contains([]string{"GLOBAL", "COMMIT", "BACKUP LOCK"}, c.kind)
}

func (c claim) ofSession() bool {
	return c.kind == namedLock || c.stopsServer() || slices.Contains(sessionModes, c.mode)
}

// addMetadataLocks gives each session its session locks, and its blockers unless it waits for a row.
func (m MySQL) addMetadataLocks(ctx context.Context, byID map[uint64]*Session) {
	var waiters []*Session
	for _, b := range byID {
		if b.State == Locked && b.Wait != RowWait {
			waiters = append(waiters, b)
		}
	}
	query := myMetadataLocks
	if len(waiters) == 0 {
		query += myRareLocks
	}
	rows, err := m.Query(ctx, query)
	owners, claims := map[claim][]uint64{}, map[uint64][]claim{}
	for _, r := range rows {
		c, id := claimOf(r), r.ID("id")
		owners[c], claims[id] = append(owners[c], id), append(claims[id], c)
		if b := byID[id]; b != nil && !c.pending && c.ofSession() {
			b.Holds = append(b.Holds, c.object())
		}
	}
	if len(waiters) == 0 {
		return
	}
	if why := m.whyUnlisted(ctx, err, true); why != "" {
		inferQueues(waiters, why)
		return
	}
	for _, b := range waiters {
		at := slices.IndexFunc(claims[b.ID], func(c claim) bool { return c.pending })
		switch {
		case at >= 0:
			b.request(claims[b.ID][at], owners)
			b.WhyUnseen = "the lock is older than the instrument wait/lock/metadata/sql/mdl, or a prepared XA transaction has it"
		case b.Wait == FlushWait:
			b.awaitFlush(claims, byID)
			b.WhyUnseen = "the server does not say which table is being flushed"
		case b.Wait == engineWait:
			b.WhyUnseen = "the server does not list the table locks of engines such as MyISAM"
		default:
			b.State = Running // it has got its lock since the sessions were listed
		}
	}
}

func (b *Session) request(c claim, owners map[claim][]uint64) {
	r := rules[c.mode]
	var blockers []uint64
	for _, held := range r.granted {
		blockers = append(blockers, owners[claim{c.kind, c.name, held, false}]...)
	}
	for _, ahead := range r.pending {
		blockers = append(blockers, owners[claim{c.kind, c.name, ahead, true}]...)
	}
	b.waitFor(blockers)
	b.Wants, b.Barrier = c.object(), r.barrier && c.kind != namedLock || c.stopsServer()
}

var (
	flushesAll = regexp.MustCompile(`(?i)^flush (\w+ )?tables?( with read lock)? ?;?$`)
	locksAll   = regexp.MustCompile(`(?i)^flush (\w+ )?tables? with read lock\b`)
)

// awaitFlush finds the statements that had a table open before it was flushed.
func (b *Session) awaitFlush(claims map[uint64][]claim, byID map[uint64]*Session) {
	text := dialect.Redact(dialect.MySQL, b.Query)
	all := flushesAll.MatchString(text)
	needed := func(c claim) bool {
		return c.kind == "TABLE" && !c.pending && (all || slices.ContainsFunc(claims[b.ID], func(own claim) bool { return own.object() == c.object() }))
	}
	for id, other := range byID {
		if other.Wait == FlushWait || other.InState < b.InState {
			continue
		}
		// A transaction closes its tables between statements, and LOCK TABLES does not.
		if slices.ContainsFunc(claims[id], func(c claim) bool { return needed(c) && (other.is(Running, Locked) || c.ofSession()) }) {
			b.Blockers = append(b.Blockers, id)
		}
	}
	b.Barrier = locksAll.MatchString(text)
}

var (
	changedTable = regexp.MustCompile("(?i)^(?:truncate(?: table)?|[a-z ]*? tables?(?: if exists)?|[a-z ]* index \\S+ on) (?:[^ .]+\\.)?`?([^ `,;(]+)")
	serverWaits  = []string{"global read lock", "commit lock", "backup lock"}
)

// inferQueues is for a server that lists no metadata locks. Their holders stay
// unknown, but the statements show which waiters are behind a Barrier: those
// that came after it, and name its table or need the whole server.
func inferQueues(waiters []*Session, why string) {
	texts := map[*Session]string{}
	var barriers []*Session
	for _, b := range waiters {
		texts[b], b.WhyUnseen = dialect.Redact(dialect.MySQL, b.Query), why
		if b.Barrier = Maintenance.MatchString(texts[b]); b.Barrier {
			barriers = append(barriers, b)
		}
	}
	for _, barrier := range barriers {
		table := changedTable.FindStringSubmatch(texts[barrier])
		behind := func(b *Session) bool { return slices.Contains(serverWaits, b.Wait) }
		if !locksAll.MatchString(texts[barrier]) {
			if table == nil || barrier.Wait != "table metadata lock" {
				continue
			}
			behind = func(b *Session) bool {
				names := strings.FieldsFunc(texts[b], func(r rune) bool { return strings.ContainsRune(" `.,;()", r) })
				return b.Wait == barrier.Wait && b.Database == barrier.Database && slices.Contains(names, table[1])
			}
		}
		for _, b := range waiters {
			if !b.Barrier && b.InState <= barrier.InState && behind(b) {
				b.Blockers = append(b.Blockers, barrier.ID)
			}
		}
	}
}

// whyUnlisted says why performance_schema does not list row locks or metadata
// locks, after a query that ended with err. It returns "" if it does list them.
func (m MySQL) whyUnlisted(ctx context.Context, err error, metadata bool) string {
	if rows, _ := m.Query(ctx, "select @@performance_schema as enabled"); len(rows) > 0 && !First(rows).Bool("enabled") {
		return "performance_schema is off, and turning it on takes a restart"
	}
	var rows []Row
	if err == nil && metadata {
		rows, err = m.Query(ctx, "select enabled from performance_schema.setup_instruments where name = 'wait/lock/metadata/sql/mdl'")
	}
	switch {
	case dialect.AccessDenied(err):
		return "that needs SELECT on performance_schema"
	case err != nil:
		return Explain(err)
	case metadata && First(rows)["enabled"] != "YES":
		return "the instrument wait/lock/metadata/sql/mdl is off in performance_schema.setup_instruments"
	}
	return ""
}
