package drill

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/drill"
	"github.com/poolgate/poolgate/lab/scenario"
	"github.com/poolgate/poolgate/lab/testdb"
)

func execute(ctx context.Context, stdin string, args ...string) (stdout, stderr string, err error) {
	var out, log strings.Builder
	cmd := Command()
	cmd.SilenceUsage = true
	cmd.SetArgs(args)
	cmd.SetIn(strings.NewReader(stdin))
	cmd.SetOut(&out)
	cmd.SetErr(&log)
	err = cmd.ExecuteContext(ctx)
	return out.String(), log.String(), err
}

func scratchSchemas(t *testing.T, db *testdb.DB) int {
	return db.Int(t, "select count(*) from information_schema.schemata where schema_name like 'poolgate_drill%'")
}

func TestUsersServerIsLeftAsItWas(t *testing.T) {
	t.Parallel()
	for name, open := range map[string]func(testing.TB) *testdb.DB{"PostgreSQL": testdb.Postgres, "MariaDB": testdb.MySQL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := open(t)
			for _, answer := range []string{"", "\n", "no\n"} {
				out, log, err := execute(t.Context(), answer, "--dsn", db.DSN())
				if err == nil || !strings.Contains(err.Error(), "no load was sent") || !strings.Contains(log, "2,800/s") || strings.Contains(out+log, db.Password) {
					t.Errorf("answer %q: got %v after\n%s%s", answer, err, out, log)
				}
			}

			ctx, interrupt := context.WithCancel(t.Context())
			defer interrupt()
			ended := make(chan error, 1)
			go func() {
				_, _, err := execute(ctx, " Y\r\n", "--dsn", db.DSN(), "--scenario", "acquire-only", "--max-conns", "4")
				ended <- err
			}()
			testdb.Eventually(t, "the scratch schema", func() bool { return scratchSchemas(t, db) == 1 })
			interrupt()
			if err := <-ended; err == nil || err.Error() != "interrupted" {
				t.Errorf("got %v, want only the interruption", err)
			}
			if n := scratchSchemas(t, db); n != 0 {
				t.Errorf("%d scratch schemas are left", n)
			}
			db.WaitBackends(t, 0)
		})
	}
}

func TestReportsAreJSONAndOnePage(t *testing.T) {
	t.Parallel()
	db, page := testdb.Postgres(t), filepath.Join(t.TempDir(), "report.html")
	room, err := scenario.Find("room")
	if err != nil {
		t.Fatal(err)
	}
	room.Window.Until = time.Second
	d := drill.Drill{Scenarios: []scenario.Scenario{room.Scaled(scenario.Scale{Pool: 0.1})}}
	f := flags{dsn: db.DSN(), yes: true, json: true, html: page}
	if d.Target, err = f.target(t.Context(), d); err != nil {
		t.Fatal(err)
	}
	var stdout strings.Builder
	cmd := Command()
	cmd.SetContext(t.Context())
	cmd.SetOut(&stdout)
	cmd.SetErr(io.Discard)
	made, err := f.drill(cmd, d)
	if err := errors.Join(err, d.Target.Close(), f.publish(made, &stdout, io.Discard)); err != nil {
		t.Fatal(err)
	}

	out := stdout.String()
	var report drill.Report
	if err := json.Unmarshal([]byte(out), &report); err != nil {
		t.Fatalf("%v in\n%s", err, out)
	}
	if c := report.Scenarios[0]; c.MaxConns != 2 || c.Plain.Pool != "pgxpool" || c.Poolgate.Streams[0].OnTime == 0 || len(c.Poolgate.Streams[0].Series) != 4 {
		t.Errorf("got %+v", c)
	}
	html, err := os.ReadFile(page)
	if text := string(html); err != nil || strings.Count(text, "<svg") != 4 || strings.Contains(text, "://") || strings.Contains(text+out, db.Password) {
		t.Errorf("want four charts and no address, got %v:\n%s", err, html)
	}
	if n := scratchSchemas(t, db); n != 0 {
		t.Errorf("%d scratch schemas are left", n)
	}
}

func TestReadSurgeGoesThroughReadsAndARoundTrip(t *testing.T) {
	t.Parallel()
	s := scenario.ReadSurge().Scaled(scenario.Scale{Rate: 0.01})
	s.Window, s.Tail, s.RoundTrip, s.Streams[0].Deadline = scenario.Span{Until: 500 * time.Millisecond}, 30*time.Second, 20*time.Millisecond, 30*time.Second
	target, err := drill.Connect(t.Context(), testdb.Postgres(t).DSN())
	if err != nil {
		t.Fatal(err)
	}
	report, err := drill.Drill{Target: target, Handle: drill.Pgx, Scenarios: []scenario.Scenario{s}}.Run(t.Context(), io.Discard, io.Discard)
	if err := errors.Join(err, target.Close()); err != nil {
		t.Fatal(err)
	}
	for name, side := range map[string]drill.Side{"pgxpool": report.Scenarios[0].Plain, "poolgate Reads()": report.Scenarios[0].Poolgate} {
		if p50 := side.Streams[0].P50; side.Pool != name || side.FirstError != "" || p50 == nil || *p50 < 19 {
			t.Errorf("want %s with no error, and no read quicker than the round trip; got %+v", name, side)
		}
	}
}

func TestGroupLeavesOutWhatSQLiteCannotRun(t *testing.T) {
	t.Parallel()
	f, log := flags{scenarios: []string{"incidents"}, sqlite: true}, new(strings.Builder)
	d, err := f.plan(Command())
	if err == nil {
		d.Target, err = f.target(t.Context(), d)
	}
	if err != nil {
		t.Fatal(err)
	}
	err = errors.Join(f.keepRunnable(&d, log), d.Target.Close())
	if err != nil || d.Scenarios[0].Name != "onset" || !strings.Contains(log.String(), "Left out: hot-key needs PostgreSQL") {
		t.Errorf("got %v and %v after\n%s", err, d.Scenarios, log)
	}
}

func TestBadInputIsNamedBeforeAnyLoad(t *testing.T) {
	t.Parallel()
	kept := filepath.Join(t.TempDir(), "old.html")
	if err := os.WriteFile(kept, []byte("old"), 0o600); err != nil {
		t.Fatal(err)
	}
	for want, args := range map[string][]string{
		"--dsn is empty":        {"--dsn", " "},
		"give one":              {"--dsn", "x", "--sqlite"},
		"port":                  {"--dsn", "postgres://app:hunter2@127.0.0.1:port/shop", "--html", kept},
		"whale, no-context":     {"--scenario", "serge"},
		"only in the simulator": {"--scenario", "patient"},
		"want pgx or sql":       {"--handle", "gorm"},
		"needs PostgreSQL":      {"--handle", "pgx", "--sqlite"},
		"cannot lock one table": {"--scenario", "surge,table-lock", "--sqlite"},
		"and --handle pgx":      {"--scenario", "read-surge", "--sqlite"},
		"[json list]":           {"--list", "--json"},
		"--max-conns is 0":      {"--max-conns", "0"},
		"--html: open":          {"--html", filepath.Join(kept, "report.html")},
		"wants a file name":     {"--html", "--json"},
	} {
		if _, log, err := execute(t.Context(), "", args...); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(log, "hunter2") {
			t.Errorf("%q: got %v, want %q", args, err, want)
		}
	}
	if data, err := os.ReadFile(kept); string(data) != "old" {
		t.Errorf("a failed drill changed the old report: %q, %v", data, err)
	}
}
