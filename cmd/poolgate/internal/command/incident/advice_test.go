package incident

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/doctor"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
)

// trouble is a staged incident.
type trouble struct {
	*stage.Stage
	*stage.Bystanders
	// blocked is the work that must succeed once the advice is followed.
	blocked []<-chan error
	// sources are flags beside --dsn.
	sources []string
	running int
}

// start returns once the statement runs or waits on the server.
func (tr *trouble) start(on stage.Execer, statement string) <-chan error {
	result := tr.Start(on, statement)
	tr.running++
	testdb.Eventually(tr.T, statement, func() bool { return tr.Running(tr.T) >= tr.running })
	return result
}

// queue returns once the statement waits for a lock.
func (tr *trouble) queue(on stage.Execer, statement string) <-chan error {
	waiting := func() int {
		return tr.Int(tr.T, tr.Pick("select count(*) from pg_locks where not granted",
			`select count(*) + (select count(*) from information_schema.innodb_trx where trx_state = 'LOCK WAIT')
				from information_schema.processlist where state like 'Waiting for %lock' or state in ('Waiting for table flush', 'User lock')`))
	}
	// InnoDB refreshes its list only after a pause.
	const pause = 110 * time.Millisecond
	before, result := waiting(), tr.start(on, statement)
	testdb.Eventually(tr.T, statement+" to wait", func() bool { time.Sleep(pause); return waiting() > before })
	return result
}

func (tr *trouble) block(statements ...string) {
	for _, statement := range statements {
		tr.blocked = append(tr.blocked, tr.queue(tr.Session(tr.App), statement))
	}
}

const read = "select * from items"

func (tr *trouble) longRead() string { return tr.Sleep(5*time.Minute) + " from items where id = 5" }

func insertWhoseFirstWaiterMovedOn(tr *trouble) {
	const insert = "insert into items (id) values (6)"
	tr.Session(tr.App, "begin", insert)
	first := tr.Session(tr.App, tr.Pick("set lock_timeout = 10", "set innodb_lock_wait_timeout = 1"))
	if tr.Await(tr.Start(first, insert)) == nil {
		tr.T.Fatal("the first waiter did not wait")
	}
	tr.Must(tr.Await(tr.Start(first, "begin")))
	tr.Must(tr.Await(tr.Start(first, stage.Update(2))))
	tr.Sessions = append(tr.Sessions, first)
	tr.block(insert)
}

func busyTransaction(tr *trouble) {
	conn := tr.Session(tr.App, "begin", stage.Update(3))
	tr.block(stage.Update(3))
	tr.keepBusy(conn)
}

func (tr *trouble) keepBusy(on stage.Execer) {
	tr.Loop(1, time.Millisecond, func(ctx context.Context, _ int) error {
		_, err := on.ExecContext(ctx, tr.Sleep(50*time.Millisecond))
		return err
	})
}

func longStatementInTransaction(tr *trouble) {
	tr.start(tr.Session(tr.App, "begin", stage.Update(3)), tr.Sleep(5*time.Minute))
	tr.block(stage.Update(3))
}

// behindADump has readers queue behind a statement that waits for a long read.
func behindADump(postgres, mysql string) func(*trouble) {
	return func(tr *trouble) {
		tr.Statements = append(tr.Statements, tr.start(tr.Session(tr.App, "begin"), tr.longRead()))
		tr.queue(tr.Session(tr.Endpoint), tr.Pick(postgres, mysql))
		tr.block(read, read, stage.Update(1))
	}
}

func leader(tr *trouble) stage.Execer {
	conn := tr.Session(tr.App, tr.Pick("select pg_advisory_lock(7)", "select get_lock('leader', 0)"))
	// This one's lock is in nobody's way.
	tr.Sessions = append(tr.Sessions, tr.Session(tr.App, tr.Pick("select pg_advisory_lock(8)", "select get_lock('other', 0)")))
	take := tr.Pick("select pg_advisory_xact_lock(7)", "select get_lock('leader', 300), release_lock('leader')")
	tr.block(take, take, take)
	return conn
}

func globalReadLock(tr *trouble) {
	tr.start(tr.Session(tr.Endpoint, "flush tables with read lock"), tr.Sleep(5*time.Minute))
	tr.block(stage.Update(1), stage.Update(2))
}

func flushBehindALongRead(tr *trouble) {
	if tr.IsMariaDB() {
		tr.T.Skip("its flush does not wait for reads")
	}
	tr.start(tr.Session(tr.App), tr.longRead())
	tr.queue(tr.Session(tr.Endpoint), "flush tables with read lock")
	tr.block(read, stage.Update(1))
}

func lockedTable(tr *trouble) {
	tr.start(tr.Session(tr.App, "lock tables items write"), tr.Sleep(5*time.Minute))
	tr.block(read, stage.Update(1))
}

func idleSessionsFillTheServer(tr *trouble) {
	tr.Sessions = append(tr.Sessions, tr.Session(tr.App, tr.Pick("select pg_advisory_lock(8)", "select get_lock('other', 0)")), tr.Session(tr.App, "begin", read))
	for tr.Pool(tr.App).PingContext(tr.T.Context()) == nil {
		continue
	}
}

func idleTransactionsFillPgBouncer(tr *trouble) {
	b := tr.PgBouncer(tr.T, server.PgBouncerOptions{PoolSize: 3})
	for range 3 {
		tr.Session(b.Endpoint, "begin", read)
	}
	tr.blocked, tr.sources = append(tr.blocked, tr.Start(tr.Pool(b.Endpoint), read)), []string{"--pgbouncer", b.DSN()}
}

// The kinds of server. MySQL and MariaDB list their table locks only with performance_schema on.
const (
	postgres = 1 << iota
	listed
	unlisted
)

var listLocks = server.Settings{"max_connections": "30", "performance_schema": "on", "performance_schema_instrument": "wait/lock/metadata/sql/mdl=on"}

var troubles = []struct {
	name  string
	on    int
	stage func(*trouble)
	// advice matches the flags that doctor must give.
	advice string
}{
	{"an insert whose first waiter moved on", postgres | listed, insertWhoseFirstWaiterMovedOn, `^--terminate [^ ,]+$`},
	{"a busy transaction", postgres | listed, busyTransaction, `^--terminate [^ ,]+$`},
	{"a long statement, whose cancel ends its transaction", postgres, longStatementInTransaction, `^--cancel [^ ,]+$`},
	{"a long statement, whose cancel leaves its transaction", listed, longStatementInTransaction, `^--terminate [^ ,]+$`},
	{"ALTER behind a dump", postgres | listed | unlisted, behindADump("begin; alter table items add column more int; commit", "alter table items add column more int"), `^--cancel [^ ,]+$`},
	{"TRUNCATE behind a dump", postgres | listed | unlisted, behindADump("do $$ begin truncate items; end $$", "truncate `items`"), `^--cancel [^ ,]+$`},
	{"a busy leader", postgres | listed, func(tr *trouble) { tr.keepBusy(leader(tr)) }, `^--terminate [^ ,]+$`},
	{"a leader in a long statement", postgres, func(tr *trouble) { tr.start(leader(tr), tr.Sleep(5*time.Minute)) }, `^--terminate [^ ,]+$`},
	{"a global read lock", listed, globalReadLock, `^--terminate [^ ,]+$`},
	{"a flush behind a long read", listed, flushBehindALongRead, `^--cancel [^ ,]+ --terminate [^ ,]+$`},
	{"LOCK TABLES", listed, lockedTable, `^--terminate [^ ,]+$`},
	{"idle sessions fill the server", postgres | listed, idleSessionsFillTheServer, `^--terminate idle .*--user=user\d+`},
	{"idle transactions fill PgBouncer", postgres, idleTransactionsFillPgBouncer, `^--terminate idle-in-tx `},
}

var advised = regexp.MustCompile("`poolgate incident ([^`]+)`")

// firstAdvice asks until the trouble is old enough for doctor to give a command.
func (tr *trouble) firstAdvice() (flags string) {
	testdb.Eventually(tr.T, "doctor to give a command", func() bool {
		text, _ := stage.Run(tr.T, doctor.Command(), append(tr.sources, "--json", "--for=1s", "--too-long=1s", "--dsn", tr.DSN())...)
		var r struct {
			Findings []struct{ Severity, Next string }
		}
		tr.T.Log(text)
		if json.Unmarshal([]byte(text), &r) != nil || len(r.Findings) == 0 || r.Findings[0].Severity == "notice" {
			return false
		}
		if strings.Contains(text, "poolgate ctl") || strings.Contains(text, "max_hold") {
			tr.T.Error("doctor gave advice for poolgate, which is not in use")
		}
		if m := advised.FindStringSubmatch(r.Findings[0].Next); m != nil {
			flags = m[1]
		}
		return flags != ""
	})
	return flags
}

func TestTheFirstAdviceFreesTheWorkAndSparesBystanders(t *testing.T) {
	t.Parallel()
	var all sync.WaitGroup
	defer all.Wait()
	// The commands see all of a server, so troubles take turns on each of a few.
	for _, kind := range []struct {
		name      string
		on, lanes int
		settings  server.Settings
	}{
		{"postgres", postgres, 2, server.Settings{"max_connections": "30"}},
		{"mysql", listed, 2, listLocks},
		{"mysql without performance_schema", unlisted, 1, server.Settings{"performance_schema": "off"}},
	} {
		turns := make(chan int, len(troubles))
		for i, c := range troubles {
			if c.on&kind.on != 0 {
				turns <- i
			}
		}
		close(turns)
		for range kind.lanes {
			all.Go(func() {
				t.Run(kind.name, func(t *testing.T) {
					site := stage.Private(t, kind.name, kind.settings)
					for i := range turns {
						t.Run(troubles[i].name, func(t *testing.T) { follow(site.New(t), troubles[i].stage, troubles[i].advice) })
					}
				})
			})
		}
	}
}

func follow(s *stage.Stage, cause func(*trouble), advice string) {
	tr := &trouble{Stage: s, Bystanders: s.Bystanders(), running: 1}
	cause(tr)
	flags := tr.firstAdvice()
	if !regexp.MustCompile(advice).MatchString(flags) {
		s.T.Fatalf("the advice is %s; want %s", flags, advice)
	}
	for _, result := range tr.blocked {
		if ended(result) {
			s.T.Fatalf("work was not blocked: %v", <-result)
		}
	}
	// On a full server, doctor's slot may not be free yet.
	testdb.Eventually(s.T, "incident to act", func() bool {
		text, err := run(s, append(strings.Fields(flags), append(tr.sources, "--apply", "--verify=0")...)...)
		s.T.Log(text, err)
		return strings.Contains(text, "\ndone ")
	})
	for _, result := range tr.blocked {
		if err := s.Await(result); err != nil {
			s.T.Errorf("the blocked work failed: %v", err)
		}
	}
	testdb.Eventually(s.T, "a new session", func() bool { return s.Pool(s.App).PingContext(s.T.Context()) == nil })
	s.Spared(tr.Bystanders)
}

func TestGroupsKeepToTheDatabaseAndToThoseThatBlock(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"postgres", "mysql"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var settings server.Settings
			if name == "mysql" {
				settings = listLocks
			}
			keepToTheDatabase(stage.Private(t, name, settings).New(t))
		})
	}
}

func keepToTheDatabase(s *stage.Stage) {
	tr := &trouble{Stage: s, Bystanders: s.Bystanders(), running: 1}
	act := func(flags ...string) string {
		text, err := run(s, append(flags, "--apply", "--verify=0")...)
		return fmt.Sprint(text, err)
	}
	other := s.Endpoint
	other.Database = "other"
	s.Exec(s.T, "create database other")
	holder := s.Session(other, "create table items (id int)", "begin", read)
	foreign := s.Start(s.Session(other), "alter table items add column more int")
	testdb.Eventually(s.T, "the other database's ALTER", func() bool {
		return s.Int(s.T, s.Pick("select count(*) from pg_locks where not granted",
			"select count(*) from information_schema.processlist where state like '%metadata lock'")) == 1
	})
	tr.Sessions = append(tr.Sessions, holder)
	if s.IsPostgres() {
		refresher := s.Session(s.Endpoint, "create materialized view slow as select pg_sleep(300)::text with no data")
		tr.Statements = append(tr.Statements, tr.start(refresher, "refresh materialized view slow"))
	}
	tr.Statements = append(tr.Statements, tr.start(s.Session(s.App), tr.longRead()))
	migrate := func() <-chan error {
		return tr.queue(s.Session(s.Endpoint), s.Pick("BEGIN; ALTER TABLE items ADD COLUMN more int; COMMIT", "/* v2 */ ALTER TABLE items ADD COLUMN more int"))
	}

	migration := migrate()
	stage.Want(s.T, act("--terminate=roots"), "Only a migration waits", "Left alone, as it is in another database", " in other")
	stage.Want(s.T, act("--cancel=migrations"), "done     cancel", " in "+s.Database+": ")
	if s.Await(migration) == nil {
		s.T.Error("the migration was not cancelled")
	}
	tr.running--
	migration = migrate()
	tr.block(read)
	stage.Want(s.T, act("--terminate=roots"), "done     cancel")
	if s.Await(migration) == nil || s.Await(tr.blocked[0]) != nil || ended(foreign) {
		s.T.Error("want only this database's migration cancelled, and its reader served")
	}
	s.Spared(tr.Bystanders)

	act("--cancel=migrations", "--database=other")
	if s.Await(foreign) == nil {
		s.T.Error("the other database's migration was not cancelled when told")
	}
	s.Spared(tr.Bystanders)
}

func TestRootsLeavesALeaderAlone(t *testing.T) {
	t.Parallel()
	s := stage.Private(t, "postgres", nil).New(t)
	tr := &trouble{Stage: s, Bystanders: &stage.Bystanders{}}
	tr.keepBusy(leader(tr))
	testdb.Eventually(t, "the leader to be seen", func() bool {
		text, _ := run(s, "--terminate=roots")
		stage.Want(t, text, "the plan has no action")
		return strings.Contains(text, "left alone unless you name it: --terminate ")
	})
}

func TestALeaderWithAStandbyIsNotSuggested(t *testing.T) {
	t.Parallel()
	s := stage.Private(t, "postgres", nil).New(t)
	tr := &trouble{Stage: s, Bystanders: &stage.Bystanders{}}
	const lead = "select pg_advisory_lock(7)"
	s.Session(s.App, lead)
	s.Session(s.App, "begin", stage.Update(1))
	tr.block(lead, stage.Update(1))
	testdb.Eventually(t, "the open transaction to be suggested", func() bool {
		text, _ := run(s)
		if strings.Count(text, "Suggested: ") > 1 {
			t.Fatal(text)
		}
		return strings.Count(text, "blocks 1: ") == 2 && strings.Contains(text, "Suggested: --terminate ")
	})
}

func TestSessionsAreChosenByWhoTheyAre(t *testing.T) {
	t.Parallel()
	stage.Each(t, nil, func(t *testing.T, site *stage.Site) {
		s := site.New(t)
		bystanders := s.Bystanders()
		idle, wakes := s.Session(s.App), s.Session(s.App)
		_, err := run(s, "--terminate=idle", "--apply")
		stage.Want(t, fmt.Sprint(err), "say whose sessions")
		o := []string{"--terminate=idle", "--idle-for=2s", "--user", s.App.User}
		testdb.Eventually(t, "two idle sessions", func() bool {
			text, _ := run(s, o...)
			return strings.Count(text, "> terminate") == 2
		})
		text := interact(s, &keyboard{Reader: strings.NewReader("y\n"), meanwhile: func() { OK(t, <-s.Start(wakes, "select 1")) }}, func(o *options) {
			o.terminate, o.filter.Users = []string{"idle"}, []string{s.App.User}
		})
		if stage.Want(t, text, "done     terminate", "skipped  terminate"); s.Await(s.Start(idle, "select 1")) == nil {
			t.Error("the idle session was not ended")
		}
		s.Must(s.Await(s.Start(wakes, "select 1")))

		busy := s.Start(wakes, s.Sleep(5*time.Minute)+" from items")
		s.WaitRunning(t, 2)
		text, _ = run(s, "--cancel=all", "--user", s.App.User, "--apply", "--verify=0")
		stage.Want(t, text, "done     cancel")
		_ = s.Await(busy) // MySQL may report an interrupted sleep as a success
		s.Spared(bystanders)
	})
}
