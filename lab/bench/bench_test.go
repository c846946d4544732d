package main

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

// The shared and the starved runs start this binary as their processes.
func TestMain(m *testing.M) {
	if len(os.Args) == 2 && (os.Args[1] == "process" || os.Args[1] == "spin") {
		main()
		return
	}
	m.Run()
}

func bench(t *testing.T, args ...string) (string, error) {
	t.Helper()
	var out strings.Builder
	cmd := command()
	cmd.SetArgs(args)
	cmd.SetOut(&out)
	err := cmd.ExecuteContext(t.Context())
	if errors.As(err, new(*server.NotInstalledError)) {
		testdb.Missing(t, err)
	}
	return out.String(), err
}

func recorded(t *testing.T, args ...string) results {
	t.Helper()
	file := filepath.Join(t.TempDir(), "results.jsonl")
	if out, err := bench(t, append(args, "--out", file)...); err != nil {
		t.Fatalf("%v after\n%s", err, out)
	}
	all, err := readResults(file)
	if err != nil {
		t.Fatal(err)
	}
	return all
}

func TestLimitersServeSomeAndRefuseSome(t *testing.T) {
	t.Parallel()
	db, err := openPostgres(t.Context(), testdb.Postgres(t).DSN())
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	// More workers than the longest backlog, with labels of both kinds.
	stream := scenario.Stream{Workers: 60, Pause: 50 * time.Millisecond, Hold: scenario.Steady(100 * time.Millisecond), Deadline: time.Minute}
	s := scenario.Scenario{Pool: 2, HandLimit: 1, Window: scenario.Span{Until: 600 * time.Millisecond}, Streams: []scenario.Stream{stream, stream}}
	s.Streams[0].Class, s.Streams[1].Class, s.Streams[0].Tenant, s.Streams[1].Tenant = "critical", "batch", "a", "b"
	s.Streams[0].Name, s.Streams[1].Name, s.Tail = "a", "b", time.Minute
	limiters, err := pickContenders([]string{"semaphores", "adaptive", "site-sem", "by-hand"}, postgres)
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range limiters {
		r, err := load.Run(t.Context(), db, c.Contender, s, load.Options{})
		if f := r.Figures.Total; err != nil || f.Served == 0 || f.Refused == 0 || f.Errored > 0 {
			t.Errorf("%s: got %+v, %v, %v", c.Name, f, r.Err, err)
		}
	}
}

func TestMeasurementResumesWhereItStopped(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "results.jsonl")
	args := []string{"run", "-s", "workers", "-c", "poolgate", "--time", "0.05", "--pool", "0.2", "--budget", "1ms", "--out", file}
	if out, err := bench(t, args...); !errors.Is(err, errMore) {
		t.Fatalf("got %v after\n%s", err, out)
	}
	for range 2 {
		if out, err := bench(t, args...); err != nil {
			t.Fatalf("got %v after\n%s", err, out)
		}
	}
	if all, err := readResults(file); err != nil || len(all) != 2 || all[0].Run.Contender == all[1].Run.Contender {
		t.Errorf("got %+v, %v; want one run of each handle", all, err)
	}
	if out, err := bench(t, append(args, "--replace", "--seed", "2")...); !errors.Is(err, errMore) {
		t.Fatalf("got %v after\n%s", err, out)
	}
	if all, err := readResults(file); err != nil || len(all) != 1 || all[0].Run.Seed != 2 {
		t.Errorf("got %+v, %v; want only the new run", all, err)
	}
}

// It is not parallel, since it would starve the other tests too.
func TestStarvedRunIsJudgedAgainstTheBestRival(t *testing.T) {
	out, err := bench(t, "run", "-s", "workers", "-c", "timeout,poolgate-db", "--time", "0.05", "--pool", "0.2", "--starve")
	if err != nil || !strings.Contains(out, "served at least the best rival's: got") {
		t.Errorf("got %v after\n%s", err, out)
	}
}

func TestSemaphoresAreSizedByTheUsualLoad(t *testing.T) {
	for name, want := range map[string]map[int]int{
		"no-context-lock": {0: 10, 1: 3},
		"batch":           {0: 14, 1: 6},
		"workers":         {0: 10},
		"auth-first":      {0: 20, load.LookupSite: 2},
	} {
		if s, err := scenario.Find(name); err != nil || !maps.Equal(sitePermits(s), want) {
			t.Errorf("%s: got %v, %v; want %v", name, sitePermits(s), err, want)
		}
	}
}

func TestCostPairsItsSlices(t *testing.T) {
	t.Parallel()
	all := recorded(t, "cost", "-c", "poolgate-db", "--callers", "2", "--pairs", "3")
	if c := all[0].Cost; len(c.Plain) != 3 || len(c.Gated) != 3 || c.Failures != 0 {
		t.Errorf("got %+v", c)
	}
}

func TestTenProcessesShareThePgBouncersBackends(t *testing.T) {
	t.Parallel()
	r := recorded(t, "shared", "--load", "workers", "--length", "3s")[0].Shared
	// Twenty backends cannot finish many more than 1,000 holds of 20 ms a second.
	if f := r.figures(); len(r.Gated) != 5 || len(r.Plain) != 5 || f.gated == 0 || f.plain == 0 || f.gated+f.plain > 1500 {
		t.Errorf("got %+v", r)
	}
}
