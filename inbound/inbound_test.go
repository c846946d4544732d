package inbound

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
)

func TestAttemptHeadersCountFromTheirOwnStart(t *testing.T) {
	for _, tc := range []struct {
		name, value string
		want        attempt
	}{
		{"x-retry-count", "0", original},
		{"x-retry-count", " 1 ", retry},
		{"x-retry-count", "soon", original},
		{"x-retry-count", "-3", original},
		{"x-stainless-retry-count", "0", original},
		{"x-stainless-retry-count", "2", retry},
		{"grpc-previous-rpc-attempts", "1", retry},
		{"x-envoy-attempt-count", "1", original},
		{"x-envoy-attempt-count", "2", retry},
		{"amz-sdk-request", "attempt=1; max=3", original},
		{"amz-sdk-request", "ttl=20300101T000000Z; attempt=2; max=3", retry},
		{"amz-sdk-request", "max=3", original},
	} {
		h := http.Header{}
		h.Set(tc.name, tc.value)
		if got := declaredAttempt(&Request{Header: func(name string) []string { return h[name] }}); got != tc.want {
			t.Errorf("%s: %s is attempt kind %d, want %d", tc.name, tc.value, got, tc.want)
		}
	}
}

func enter(ctx context.Context, t *testing.T, cfg Config) (context.Context, func()) {
	gate, err := poolgate.New(poolgate.Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(gate.Close)
	guard, err := New(gate, cfg)
	if err != nil {
		t.Fatal(err)
	}
	ctx, end, err := guard.Enter(ctx, Work{}, Request{Route: "pay"})
	if err != nil {
		t.Fatal(err)
	}
	return ctx, end
}

func TestContextEndsForTheFirstReason(t *testing.T) {
	left := errors.New("the client left")
	for name, tc := range map[string]struct {
		happen     func(context.CancelCauseFunc)
		err, cause error
	}{
		"time passes":      {func(context.CancelCauseFunc) { time.Sleep(time.Second + 1) }, context.DeadlineExceeded, context.DeadlineExceeded},
		"the parent ends":  {func(cancel context.CancelCauseFunc) { cancel(left) }, context.Canceled, left},
		"the request ends": {func(context.CancelCauseFunc) {}, context.Canceled, context.Canceled},
	} {
		synctest.Test(t, func(t *testing.T) {
			parent, cancel := context.WithCancelCause(t.Context())
			defer cancel(nil)
			ctx, end := enter(parent, t, Config{Timeout: time.Second})
			child, stop := context.WithCancel(ctx)
			defer stop()
			tc.happen(cancel)
			end()
			for _, ctx := range []context.Context{ctx, child} {
				if <-ctx.Done(); !errors.Is(context.Cause(ctx), tc.cause) || !errors.Is(ctx.Err(), tc.err) {
					t.Errorf("%s: got %v because of %v", name, ctx.Err(), context.Cause(ctx))
				}
			}
		})
	}
}

func TestPrintingAContextReadsNothingThatChanges(t *testing.T) {
	ctx, end := enter(t.Context(), t, Config{Timeout: time.Hour})
	go end()
	if got := fmt.Sprint(ctx); got != "poolgate.Request(pay)" {
		t.Errorf("got %s", got)
	}
}

func TestKeysAreRememberedForAMinuteAndNeverConfused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var k keys
		once := func(tenant, key string) attempt {
			var held heldKey
			defer func() { held.end() }()
			return k.begin(&held, tenant, "pay", key)
		}
		var running heldKey
		k.begin(&running, "a", "pay", "slow")
		for i := range 4 * keySlots {
			if got := once("a", strconv.Itoa(i)); got != original {
				t.Fatalf("new key %d is attempt kind %d", i, got)
			}
		}
		if once("a", "slow") != hedge {
			t.Error("a key in flight was pushed out")
		}
		if once("b", "slow") != original {
			t.Error("one tenant's key is taken for another's")
		}
		running.end()
		if once("a", "slow") != retry {
			t.Error("a key that has ended is not a retry")
		}
		time.Sleep(keyRemembered + time.Second)
		if once("a", "slow") != original {
			t.Error("an old key is still a repeat")
		}
	})
}
