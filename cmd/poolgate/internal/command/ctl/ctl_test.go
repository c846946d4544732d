package ctl_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/ctl"
	"github.com/poolgate/poolgate/config"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
)

const token = "0123456789abcdef"

type instance struct {
	*config.Manager
	server *httptest.Server
}

type fleet struct {
	t         *testing.T
	instances []instance
	urls      []string
}

func newFleet(t *testing.T, n int) *fleet {
	t.Parallel()
	f := &fleet{t: t}
	for i := range n {
		gate, err := poolgate.New(poolgate.Config{MaxConns: 10, Logger: slog.New(slog.DiscardHandler)})
		Must(t, err)
		m, err := config.Manage(gate, config.Options{File: f.file("{max_conns: 8, phases: {peak: {lasts: 1h, settings: {max_conns: 30}}}}")})
		Must(t, err)
		t.Cleanup(m.Close)
		handler, err := admin.New(m, admin.Config{Token: token, Instance: fmt.Sprint("wallet-", i)})
		Must(t, err)
		t.Cleanup(handler.Close)
		mux := http.NewServeMux()
		mux.Handle("/poolgate/", handler)
		server := httptest.NewServer(mux)
		t.Cleanup(server.Close)
		f.instances, f.urls = append(f.instances, instance{m, server}), append(f.urls, server.URL+"/poolgate/")
	}
	return f
}

func (f *fleet) file(text string) string { return stage.File(f.t, text) }

func (f *fleet) runContext(ctx context.Context, args ...string) (code int, stdout, failure string) {
	var out strings.Builder
	cmd := ctl.Command()
	cmd.SilenceErrors, cmd.SilenceUsage = true, true
	cmd.SetOut(&out)
	cmd.SetErr(f.t.Output())
	cmd.SetArgs(append([]string{args[0], "-a", strings.Join(f.urls, ","), "--admin-timeout=30s", "--token-file", f.file(token + "\r\n")}, args[1:]...))
	err := cmd.ExecuteContext(ctx)
	if coder, ok := errors.AsType[interface {
		error
		ExitCode() int
	}](err); ok {
		return coder.ExitCode(), out.String(), err.Error()
	} else if err != nil {
		return -1, out.String(), err.Error()
	}
	return 0, out.String(), ""
}

// want runs a command line and checks its exit code and what it says.
func (f *fleet) want(line string, code int, says ...string) string {
	f.t.Helper()
	got, out, failure := f.runContext(f.t.Context(), strings.Fields(line)...)
	for _, part := range append(says, "") {
		if got != code || !strings.Contains(out+failure, part) {
			f.t.Fatalf("%s: want exit %d and %q; got %d:\n%s%s", line, code, part, got, out, failure)
		}
	}
	return out
}

func (f *fleet) wantSizes(want string) {
	f.t.Helper()
	var sizes []int
	for _, in := range f.instances {
		sizes = append(sizes, in.Gate().Stats().MaxConns)
	}
	if fmt.Sprint(sizes) != want {
		f.t.Fatalf("the sizes are %v, want %s", sizes, want)
	}
}

func TestOverridesGoToEveryInstanceUnderOneID(t *testing.T) {
	f := newFleet(t, 2)
	for line, says := range map[string]string{
		"pause batch": "pause class batch for 15m0s", "cap default 3 --for 1h": "cap class default at 3 for 1h0m0s",
		"block export": `no operation named "export" has run here yet`, "cap-operation export 2": "cap operation export at 2",
		"freeze-retries": "freeze retries", "breaker closed": "force breaker closed", "drain": "drain", "mode enforce": "set mode enforce",
	} {
		f.want(line+" -m why", 0, says)
	}
	id := regexp.MustCompile(`clear (\w+)`).FindStringSubmatch(f.want("resize 3 -m why --owner lee", 0))[1]
	f.wantSizes("[3 3]")
	f.want("overrides", 0, id, "lee: why")
	f.want("status", 0, "overrides: 9", "is draining")
	f.want("config show", 0, "max_conns", "override")
	f.want("__complete clear "+id[:1], 0, id)
	f.want("clear -m over "+id, 0, "cleared")
	f.wantSizes("[8 8]")
	f.want("clear -m over "+id, 1, "no instance has")
	f.want("phase peak -m sale", 0)
	f.wantSizes("[30 30]")
	f.want("log", 0, "override cleared", "phase entered")
	f.want("report", 0, "only observe mode")
	f.want("fleet", 1, "in no fleet")
}

func TestMistakesAreNamedAndChangeNothing(t *testing.T) {
	f := newFleet(t, 1)
	f.want("pause batch", 2, "say why")
	f.want("pause bach -m why", 1, `did you mean "batch"?`)
	f.want("cap batch many -m why", 2, "whole number")
	f.want("breaker opne -m why", 2, `did you mean "open"?`)
	f.want("pause batch -m why --for 10", -1, "no unit")
	f.want("puase batch", -1, `did you mean "pause"?`)
	f.want("pause batch -m why --token-file "+f.file("wrong"), 1, "token is missing or wrong")
	f.want("config apply -m why "+f.file("max_con: 1"), 1, "file:1: max_con")
	f.urls = []string{f.instances[0].server.URL}
	f.want("clear x -m why", 1, "is it mounted at that path?")
	if events := f.instances[0].Status().Events; len(events) != 1 {
		t.Error(events)
	}
}

func TestInstancesThatMissAChangeAreNamed(t *testing.T) {
	f := newFleet(t, 3)
	down := f.instances[1].server
	f.urls[1] = down.URL + "/elsewhere"
	address := down.Listener.Addr().String()
	f.want("resize 3 -m why", 3, "1 of 3 instances did not take the change:\n  "+address)
	f.wantSizes("[3 8 3]")
	var answers []struct {
		Address, Error string
		OK             bool
	}
	if err := json.Unmarshal([]byte(f.want("drain -m why --json", 3)), &answers); err != nil || !answers[0].OK || answers[1].Address != address || answers[1].Error == "" {
		t.Error(answers, err)
	}
}

func TestRollbackNeverLeavesAGoodVersion(t *testing.T) {
	f := newFleet(t, 2)
	f.want("rollback -m why", 1, "no version before")
	f.want("config apply -m why "+f.file("max_conns: 20"), 0)
	good := f.instances[0].Status().Version.ID
	f.want("config apply -m why "+f.file("max_conns: 1"), 0)
	f.want("rollback -m why", 0, good)
	f.wantSizes("[20 20]")
	Must(t, f.instances[0].Apply([]byte("max_conns: 2"), config.Author{Owner: "o", Reason: "r"}))
	f.want("rollback -m why", 1, "differ in their versions")
	f.want("rollback -m why "+good, 0)
	f.wantSizes("[20 20]")
	f.want("config show "+good, 0, "max_conns: 20\n")
	f.want("config versions", 0, "in force", "the file")
	f.want("config reload -m why", 0)
	f.wantSizes("[8 8]")
}

func TestAnInstancesTextCannotActOnTheTerminal(t *testing.T) {
	f := newFleet(t, 1)
	const text = "a\x1b[2J\r\nb\u202e"
	_, err := f.instances[0].Gate().Acquire(poolgate.WithTenant(poolgate.WithOperation(t.Context(), text), text))
	Must(t, err)
	for _, line := range []string{"status", "holders"} {
		f.want(line, 0, `a\x1b[2J\r\nb\u202e`)
	}
	if out := f.want("__complete block a", 0); strings.Contains(out, "\x1b") {
		t.Errorf("%q", out)
	}
}

// load keeps each instance's eight connections about half busy, with holds that vary.
func (f *fleet) load() *fleet {
	var workers sync.WaitGroup
	f.t.Cleanup(workers.Wait)
	for _, in := range f.instances {
		for range 12 {
			workers.Go(func() {
				for ctx := f.t.Context(); ctx.Err() == nil; time.Sleep(rand.N(60 * time.Millisecond)) {
					if lease, err := in.Gate().Acquire(context.WithoutCancel(ctx)); err == nil {
						time.Sleep(rand.N(30 * time.Millisecond))
						lease.Release()
					}
				}
			})
		}
	}
	return f
}

func TestBadCanaryRollsItselfBack(t *testing.T) {
	for measure, text := range map[string]string{"acquire p99": "max_conns: 1", "refusals": "{max_conns: 1, max_wait: 1us}"} {
		t.Run(measure, func(t *testing.T) {
			f := newFleet(t, 3).load()
			f.want("canary --for 3s -m why "+f.file(text), 4, "rolled back: "+measure)
			f.wantSizes("[8 8 8]")
		})
	}
}

func TestHarmlessCanarySurvivesTheNoise(t *testing.T) {
	f := newFleet(t, 3).load()
	f.want("canary --for 4s -m why "+f.file("max_conns: 9"), 0, "in force on 3 instances")
	f.wantSizes("[9 9 9]")
}

func TestCanaryWithNoTrafficIsNotAdoptedAndPicksTheSameInstances(t *testing.T) {
	f := newFleet(t, 4)
	var picked []string
	for range 2 {
		var outcome struct{ Canaries []string }
		if err := json.Unmarshal([]byte(f.want("canary --for 30ms --share 50% --json -m why "+f.file("max_conns: 9"), 5, "too little traffic")), &outcome); err != nil || len(outcome.Canaries) != 2 {
			t.Fatal(outcome, err)
		}
		f.wantSizes("[8 8 8 8]")
		picked, f.urls = append(picked, fmt.Sprint(outcome.Canaries)), append(f.urls[1:], f.urls[0])
	}
	if picked[0] != picked[1] {
		t.Error(picked)
	}
}

func TestInterruptedCanaryRollsBack(t *testing.T) {
	f := newFleet(t, 2)
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	codes, path := make(chan int, 1), f.file("max_conns: 9")
	go func() {
		code, _, _ := f.runContext(ctx, "canary", "--for=3s", "-m", "why", path)
		codes <- code
	}()
	testdb.Eventually(t, "the trial", func() bool { return f.instances[0].Status().Trial != nil || f.instances[1].Status().Trial != nil })
	if interrupt(); <-codes != 5 {
		t.Error("want exit 5")
	}
	f.wantSizes("[8 8]")
}
