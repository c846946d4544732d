package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate/cmd/poolgate/cli"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/example/wallet"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestTheSampleConfigIsValid(t *testing.T) {
	text, err := strictyaml.ReadFile("poolgate.yml")
	if err == nil {
		_, err = config.Check("poolgate.yml", text)
	}
	OK(t, err)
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
		DSN: testdb.Postgres(t).DSN(), MaxConns: 1, ExportDelay: 1500 * time.Millisecond, Logger: slog.New(slog.DiscardHandler),
	})
	Must(t, err)
	defer service.Close()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(t, err)
	ops, err := operate(service, "", listener)
	Must(t, err)
	defer ops.close()

	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	client := func(method, path, body string) {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			r := httptest.NewRequestWithContext(ctx, method, path, strings.NewReader(body))
			r.Header.Set("Idempotency-Key", rand.Text())
			ops.api.ServeHTTP(httptest.NewRecorder(), r)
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
			res, err := http.Get("http://" + listener.Addr().String() + "/metrics")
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

	url, token, _ := strings.Cut(ops.link, "#token=")
	tokenFile := filepath.Join(t.TempDir(), "token")
	Must(t, os.WriteFile(tokenFile, []byte(cmp.Or(token, os.Getenv("POOLGATE_TOKEN"))), 0o600))
	cmd := cli.Command()
	cmd.SetOut(t.Output())
	cmd.SetArgs([]string{"ctl", "pause", "batch", "--for=6s", "-m", "exports crowd out transfers", "--admin", url, "--token-file", tokenFile})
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
