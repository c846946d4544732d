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
	. "github.com/poolgate/poolgate/internal/testkit/expect"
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
		Equal(t, tc.name+": "+tc.value, declaredAttempt(&Request{Header: func(name string) []string { return h[name] }}), tc.want)
	}
}

func enter(ctx context.Context, t *testing.T, cfg Config) (context.Context, func()) {
	gate, err := poolgate.New(poolgate.Config{})
	Must(t, err)
	t.Cleanup(gate.Close)
	guard, err := New(gate, cfg)
	Must(t, err)
	ctx, end, err := guard.Enter(ctx, Work{}, Request{Route: "pay"})
	Must(t, err)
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
	Equal(t, "the text", fmt.Sprint(ctx), "poolgate.Request(pay)")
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
		Equal(t, "a key in flight, after many others", once("a", "slow"), hedge)
		Equal(t, "the same key of another tenant", once("b", "slow"), original)
		running.end()
		Equal(t, "a key that has ended", once("a", "slow"), retry)
		time.Sleep(keyRemembered + time.Second)
		Equal(t, "an old key", once("a", "slow"), original)
	})
}
