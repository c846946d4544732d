// Package example_test runs the command against the example service.
package example_test

import (
	"context"
	"crypto/rand"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/cmd/poolgate/cli"
	"github.com/poolgate/poolgate/example/wallet"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/mount"
)

const token = "0123456789abcdef"

var mounted = mount.Config{Addr: "127.0.0.1:0", Admin: admin.Config{Token: token}}

func send(ctx context.Context, api http.Handler, method, path, body string) (status int) {
	r, w := httptest.NewRequestWithContext(ctx, method, path, strings.NewReader(body)), httptest.NewRecorder()
	r.Header.Set("Idempotency-Key", rand.Text())
	api.ServeHTTP(w, r)
	return w.Code
}

// total adds up the series of a scrape that start with a prefix.
func total(scrape, prefix string) (sum float64) {
	for _, m := range regexp.MustCompile(`(?m)^poolgate_`+regexp.QuoteMeta(prefix)+`.* (\S+)$`).FindAllStringSubmatch(scrape, -1) {
		n, _ := strconv.ParseFloat(m[1], 64)
		sum += n
	}
	return sum
}

func TestPausingBatchThroughCtlRelievesTransfersUntilItExpires(t *testing.T) {
	t.Parallel()
	// The gate keeps room for transfers by itself wherever there is room to keep.
	// With one connection, each turn that an export gets outlasts their deadline.
	service, err := wallet.Open(t.Context(), wallet.Config{
		DSN: testdb.Postgres(t).DSN(), Mount: mounted, MaxConns: 1, ExportDelay: 1500 * time.Millisecond, Logger: slog.New(slog.DiscardHandler),
	})
	Must(t, err)
	defer service.Close()
	ops := "http://" + service.Ops.Addr().String()

	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	client := func(method, path, body string) {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			send(ctx, service.HTTP, method, path, body)
		}
	}
	clients.Go(func() { client("POST", "/transfers", `{"from":1,"to":2,"amount":1}`) })
	for range 4 {
		clients.Go(func() { client("GET", "/export", "") })
	}

	var scrape string
	await := func(what string, cond func() bool) {
		t.Helper()
		testdb.Within(t, 45*time.Second, what, func() bool {
			res, err := http.Get(ops + "/metrics")
			Must(t, err)
			defer res.Body.Close()
			body, err := io.ReadAll(res.Body)
			scrape = string(body)
			return err == nil && cond()
		})
	}
	const (
		paid, refused   = `request_seconds_count{code="201"`, `refused_total{class="critical"`
		exports, paused = `admitted_total{class="batch"`, `paused{class="batch"`
	)
	await("refused transfers", func() bool { return total(scrape, refused) > 0 })

	cmd := cli.Command()
	cmd.SetOut(t.Output())
	cmd.SetArgs([]string{"ctl", "pause", "batch", "--for=6s", "-m", "exports crowd out transfers", "--admin", ops + "/poolgate", "--token-file", stage.File(t, token)})
	Must(t, cmd.ExecuteContext(ctx))

	await("the last export to end", func() bool { return total(scrape, `running{class="batch"`) == 0 })
	quietSince, pausedAt := scrape, scrape
	await("ten transfers in a row", func() bool {
		if total(scrape, refused) > total(quietSince, refused) {
			quietSince = scrape
		}
		return total(scrape, paid) >= total(quietSince, paid)+10
	})
	if total(scrape, `overrides{kind="pause_class"`) != 1 || total(scrape, paused) != 1 || total(scrape, exports) != total(pausedAt, exports) {
		t.Fatalf("transfers did not recover during the pause:\n%s", scrape)
	}
	await("the override to expire", func() bool { return total(scrape, `overrides{`)+total(scrape, paused) == 0 })
	await("exports to resume", func() bool { return total(scrape, exports) > total(pausedAt, exports) })
}

func TestIncidentRestoresTransfersFromABatchFloodWithABlocker(t *testing.T) {
	t.Parallel()
	s := stage.Private(t, "postgres", nil).New(t)
	service, err := wallet.Open(t.Context(), wallet.Config{DSN: s.App.DSN(), Mount: mounted, MaxConns: 4, ExportDelay: time.Second, Logger: slog.New(slog.DiscardHandler)})
	Must(t, err)
	t.Cleanup(func() { OK(t, service.Close()) })
	flags := []string{"incident", "--dsn", s.DSN(), "--admin", "http://" + service.Ops.Addr().String() + "/poolgate", "--token-file", stage.File(t, token)}

	backfill := s.Begin(s.Pool(s.App), "update wallet_accounts set balance = 0 where id = 1")
	var paid, failed, exported atomic.Int64
	s.Loop(30, 50*time.Millisecond, func(ctx context.Context, _ int) error {
		if send(ctx, service.HTTP, http.MethodGet, "/export", "") == http.StatusOK {
			exported.Add(1)
		}
		return nil
	})
	s.Loop(4, 50*time.Millisecond, func(ctx context.Context, _ int) error {
		if send(ctx, service.HTTP, http.MethodPost, "/transfers", `{"from":1,"to":2,"amount":1}`) == http.StatusCreated {
			paid.Add(1)
		} else {
			failed.Add(1)
		}
		return nil
	})
	testdb.Eventually(t, "transfers to fail in the flood", func() bool { return failed.Load() >= 4 && exported.Load() > 0 })
	if paid.Load() > 0 {
		t.Fatal("a transfer got past the blocker")
	}

	text, err := stage.Run(t, cli.Command(), append(flags, "--apply", "--verify=20s", "--terminate=roots", "--owner=ana", "-m", "transfers fail")...)
	t.Log(text)
	Must(t, err)
	Has(t, text, "done     pause class batch", "done     terminate", "yes      unintended refusals stopped", "yes      useful completions recovered")
	if backfill.Commit() == nil {
		t.Error("the blocker's transaction survived")
	}
	testdb.Eventually(t, "the last export to end", func() bool { return service.Gate.Stats().Classes[poolgate.Batch].Running == 0 })
	paidBefore, failedBefore := paid.Load(), failed.Load()
	testdb.Eventually(t, "fifty transfers", func() bool { return paid.Load() >= paidBefore+50 })
	if batch := service.Gate.Stats().Classes[poolgate.Batch]; failed.Load() > failedBefore || batch.Running > 0 {
		t.Errorf("%d transfers failed since, and %d exports run", failed.Load()-failedBefore, batch.Running)
	}
}
