package main

import (
	"context"
	"crypto/rand"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/cmd/poolgate/cli"
	"github.com/poolgate/poolgate/example/wallet"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestIncidentRestoresTransfersFromABatchFloodWithABlocker(t *testing.T) {
	t.Parallel()
	s := stage.Private(t, "postgres", nil).New(t)
	service, err := wallet.Open(t.Context(), wallet.Config{DSN: s.App.DSN(), MaxConns: 4, ExportDelay: time.Second, Logger: slog.New(slog.DiscardHandler)})
	s.Must(err)
	t.Cleanup(service.Close)
	flags := append([]string{"incident", "--dsn", s.DSN()}, stage.Admin(t, service.Gate)...)

	backfill := s.Begin(s.Pool(s.App), "update wallet_accounts set balance = 0 where id = 1")
	send := func(ctx context.Context, method, path, body string) int {
		r, w := httptest.NewRequestWithContext(ctx, method, path, strings.NewReader(body)), httptest.NewRecorder()
		r.Header.Set("Idempotency-Key", rand.Text())
		service.HTTP.ServeHTTP(w, r)
		return w.Code
	}
	var paid, failed, exported atomic.Int64
	s.Loop(30, 50*time.Millisecond, func(ctx context.Context, _ int) error {
		if send(ctx, http.MethodGet, "/export", "") == http.StatusOK {
			exported.Add(1)
		}
		return nil
	})
	s.Loop(4, 50*time.Millisecond, func(ctx context.Context, _ int) error {
		if send(ctx, http.MethodPost, "/transfers", `{"from":1,"to":2,"amount":1}`) == http.StatusCreated {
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
	if t.Log(text); err != nil {
		t.Fatal(err)
	}
	stage.Want(t, text, "done     pause class batch", "done     terminate", "yes      unintended refusals stopped", "yes      useful completions recovered")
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
