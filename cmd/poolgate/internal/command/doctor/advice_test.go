package doctor

import (
	"context"
	"database/sql"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/ctl"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/incident"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/diagnosis"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
)

const (
	read = "select * from items"
	// The names need quoting in a shell.
	victim, culprit = "shop.(*Cart).Pay", "GET /ana's $report"
)

// outage is a service in a staged incident.
type outage struct {
	*stage.Stage
	*stage.Bystanders
	gated bool
	db    *sql.DB
	// admin and pooler are the flags that lead to those sources.
	admin, pooler []string
	// served counts the calls of the victim that succeeded.
	served  atomic.Int64
	workers int64
	// explains is more that an instance must say.
	explains string
}

func (o *outage) open(e server.Endpoint, cfg poolgate.Config) {
	if !o.gated {
		o.db = o.Pool(e)
		o.db.SetMaxOpenConns(cfg.MaxConns)
		return
	}
	if cfg.LeakAfter == 0 {
		cfg.LeakAfter = time.Hour
	}
	pool, flags := o.Instance(e, cfg)
	o.db, o.admin = pool.DB(), flags
}

// serve has workers repeat the victim's statements, in a transaction if there are several.
func (o *outage) serve(workers int, patience time.Duration, statements ...string) {
	o.workers = int64(workers)
	o.Loop(workers, 20*time.Millisecond, func(ctx context.Context, _ int) (err error) {
		ctx, cancel := context.WithTimeout(poolgate.WithOperation(ctx, victim), patience)
		defer cancel()
		if len(statements) == 1 {
			_, err = o.db.ExecContext(ctx, statements[0])
		} else {
			err = inTx(ctx, o.db, true, statements...)
		}
		if err == nil {
			o.served.Add(1)
		}
		return err
	})
}

// begin leaves a transaction of the culprit open.
func (o *outage) begin(statement string) {
	ctx := poolgate.WithOperation(o.T.Context(), culprit)
	tx, err := o.db.BeginTx(ctx, nil)
	o.Must(err)
	_, err = tx.ExecContext(ctx, statement)
	o.Must(err)
}

// running waits until so many statements run or wait for a lock, beside the bystander's.
func (o *outage) running(n int) {
	testdb.Eventually(o.T, "the statements to start", func() bool { return o.Running(o.T) > n })
}

func rowLock(conns, workers int) func(*outage) {
	return func(o *outage) {
		o.open(o.App, poolgate.Config{MaxConns: conns})
		o.Session(o.App, "begin", stage.Update(1))
		if o.serve(workers, time.Hour, stage.Update(1)); workers > conns {
			// On MySQL the service's role may not see locks.
			o.explains = o.Pick("behind session", "update items set note = ?")
		}
	}
}

func writesTimeOut(o *outage) {
	o.open(o.App, poolgate.Config{MaxConns: 12})
	o.Session(o.App, "begin", stage.Update(1))
	o.Repeat(2, o.db, read)
	o.serve(3, 700*time.Millisecond, stage.Update(1))
}

func lockTimeouts(o *outage) {
	o.open(o.App, poolgate.Config{MaxConns: 8})
	o.Session(o.App, "begin", stage.Update(1))
	o.serve(1, time.Hour, "set local lock_timeout = 400", stage.Update(1))
}

func ownTransaction(o *outage) {
	o.open(o.App, poolgate.Config{MaxConns: 8})
	o.begin(stage.Update(1))
	o.serve(4, time.Hour, stage.Update(1))
}

func longTransaction(o *outage) {
	o.open(o.App, poolgate.Config{MaxConns: 8})
	o.Start(o.Session(o.App, "begin", stage.Update(1)), o.Sleep(5*time.Minute))
	o.running(1)
	o.serve(4, time.Hour, stage.Update(1))
}

func migration(o *outage) {
	o.open(o.App, poolgate.Config{MaxConns: 8})
	o.Statements = append(o.Statements, o.Start(o.Session(o.App, "begin", read), o.Sleep(5*time.Minute)+" from items where id = 5"))
	o.running(1)
	o.Start(o.Session(o.Endpoint), "alter table items add column more int")
	o.running(2)
	o.serve(4, time.Hour, read)
}

func reports(once bool) func(*outage) {
	return func(o *outage) {
		o.open(o.App, poolgate.Config{MaxConns: 4})
		o.Loop(4, 0, func(ctx context.Context, _ int) error {
			_, err := o.db.ExecContext(poolgate.WithOperation(ctx, culprit), o.Sleep(5*time.Minute)+" as monthly")
			if once {
				<-ctx.Done()
			}
			return err
		})
		o.running(4)
		o.serve(2, time.Hour, read)
	}
}

func openTransactions(leakAfter time.Duration) func(*outage) {
	return func(o *outage) {
		o.open(o.App, poolgate.Config{MaxConns: 4, LeakAfter: leakAfter})
		for range 4 {
			o.begin(read)
		}
		o.serve(2, time.Hour, read)
	}
}

func pgBouncerHeldByIdle(o *outage) {
	b := o.PgBouncer(o.T, server.PgBouncerOptions{PoolSize: 2})
	o.pooler = []string{"--pgbouncer", b.DSN()}
	o.open(b.Endpoint, poolgate.Config{MaxConns: 4})
	o.Session(b.Endpoint, "begin", read)
	o.Session(b.Endpoint, "begin", read)
	o.serve(3, time.Hour, "begin; select 1; commit")
}

// Where an incident is staged.
const (
	plain = 1 << iota
	gated
	postgresOnly
)

// Package incident has more lock chains without the library, one for each way to free them.
var incidents = []struct {
	name  string
	on    int
	stage func(*outage)
	// want is the first finding, and advice the start of its first command.
	want   kind
	advice string
	// blames is the operation that an instance must name in the evidence.
	blames string
}{
	{"a forgotten transaction", plain | gated, rowLock(12, 3), lockChain, "incident --terminate", victim},
	{"the pool is full of stuck writes", plain | gated, rowLock(8, 66), lockChain, "incident --terminate", victim},
	{"writes time out while reads go on", plain | gated, writesTimeOut, lockChain, "incident --terminate", victim},
	{"writes reach the server's lock timeout", plain | gated | postgresOnly, lockTimeouts, lockChain, "incident --terminate", victim},
	{"the service blocks itself", gated, ownTransaction, lockChain, "incident --terminate", victim},
	{"a long statement holds a lock", gated, longTransaction, lockChain, "incident --", victim},
	{"a migration waits for a dump", gated, migration, lockChain, "incident --cancel", victim},
	{"reports take the pool", plain, reports(true), slowOperation, "incident --cancel", ""},
	{"reports take the pool again and again", gated, reports(false), slowOperation, "ctl cap-operation", culprit},
	{"transactions wait for something else", gated, openTransactions(time.Hour), idleInTx, "ctl cap-operation", culprit},
	{"a leak takes the pool", gated, openTransactions(time.Second), leak, "ctl cancel", ""},
	{"idle transactions fill PgBouncer", plain | gated | postgresOnly, pgBouncerHeldByIdle, idleInTx, "incident --terminate idle-in-tx", ""},
}

var advised = regexp.MustCompile("`poolgate ([^`]+)`")

// follow runs a command as a shell would read it, and reports whether it acted.
func (o *outage) follow(command string) bool {
	words, err := exec.CommandContext(o.T.Context(), "sh", "-c", `printf '%s\n' `+command).Output()
	o.Must(err)
	args := strings.Split(strings.TrimSpace(string(words)), "\n")
	if args[0] == "incident" {
		text, err := stage.Run(o.T, incident.Command(), slices.Concat(args[1:], o.admin, o.pooler,
			[]string{"--dsn", o.DSN(), "--owner=ana", "--sample=1s", "--apply", "--verify=0"})...)
		o.T.Log(text, err)
		return regexp.MustCompile(`\ndone +(cancel|terminate)`).MatchString(text)
	}
	cmd := ctl.Command()
	cmd.SetOut(o.T.Output())
	cmd.SetArgs(slices.Concat(args[1:], o.admin, []string{"--owner=ana"}))
	return cmd.ExecuteContext(o.T.Context()) == nil
}

func TestTheFirstAdviceEndsTheIncident(t *testing.T) {
	t.Parallel()
	var all sync.WaitGroup
	defer all.Wait()
	for name, settings := range map[string]server.Settings{
		"postgres": nil,
		"mysql":    {"performance_schema": "on", "performance_schema_instrument": "wait/lock/metadata/sql/mdl=on"},
	} {
		// The commands see all of a server, so incidents take turns on each of a few.
		turns := make(chan func(*testing.T, *stage.Site), 2*len(incidents))
		for _, c := range incidents {
			for with, label := range map[int]string{plain: "plain", gated: "gated"} {
				if c.on&with == 0 || c.on&postgresOnly != 0 && name != "postgres" {
					continue
				}
				turns <- func(t *testing.T, site *stage.Site) {
					t.Run(c.name+", "+label, func(t *testing.T) {
						s := site.New(t)
						o := &outage{Stage: s, Bystanders: s.Bystanders(), gated: with == gated}
						c.stage(o)
						o.resolve(c.want, c.advice, c.blames)
					})
				}
			}
		}
		close(turns)
		for range 3 {
			all.Go(func() {
				t.Run(name, func(t *testing.T) {
					site := stage.Private(t, name, settings)
					for turn := range turns {
						turn(t, site)
					}
				})
			})
		}
	}
}

func (o *outage) resolve(want kind, advice, blames string) {
	var first *finding
	testdb.Eventually(o.T, fmt.Sprintf("%s to rank first, with the advice %s", want, advice), func() bool {
		r, text := examine(o.Stage, slices.Concat(o.admin, o.pooler, []string{"--dsn", o.DSN()})...)
		if o.T.Log(text); !o.gated && strings.Contains(text, "poolgate ctl") {
			o.T.Error("doctor gave advice for poolgate, which is not in use")
		}
		if len(r.Findings) == 0 {
			return false
		}
		first = r.Findings[0]
		evidence := fmt.Sprint(first.Evidence)
		named := !o.gated || blames == "" || strings.Contains(evidence, fmt.Sprintf("shop: %q", blames)) && strings.Contains(evidence, o.explains)
		return first.Kind == want && first.Severity != notice && named && strings.HasPrefix(advised.FindString(first.Next), "`poolgate "+advice)
	})
	before := o.served.Load()
	if time.Sleep(100 * time.Millisecond); o.served.Load() > before {
		o.T.Fatal("the service works without any advice")
	}
	for _, command := range advised.FindAllStringSubmatch(first.Next, -1) {
		testdb.Eventually(o.T, command[1], func() bool { return o.follow(command[1]) })
	}
	testdb.Eventually(o.T, "the service to recover", func() bool { return o.served.Load() >= before+10*o.workers })
	o.Spared(o.Bystanders)
}

func TestAnInstancesDiagnosisIsAFindingWithoutTheServer(t *testing.T) {
	for want, d := range map[string]diagnosis.Diagnosis{
		"critical A slow operation: pay":                   {Level: diagnosis.Trouble, Kind: diagnosis.Timeouts, Operation: "pay"},
		"notice A slow operation: report":                  {Level: diagnosis.Notice, Kind: diagnosis.Stuck, Operation: "report"},
		"warning The fleet's store is lost to 1 instance.": {Level: diagnosis.Notice, Kind: diagnosis.FleetStore},
		"": {Level: diagnosis.Notice, Kind: diagnosis.Operator},
	} {
		instance := &inspect.Instance{Client: &adminclient.Client{}, Status: adminapi.Status{Bottleneck: d}}
		got := ""
		for _, f := range newExam(inspect.Window{{Instances: []*inspect.Instance{instance}}}, time.Second).findings() {
			got += fmt.Sprint(f.Severity, " ", f.Summary)
		}
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
