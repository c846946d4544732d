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
		if got := declaredAttempt(func(name string) []string { return h[name] }); got != tc.want {
			t.Errorf("%s: %s is attempt kind %d, want %d", tc.name, tc.value, got, tc.want)
		}
	}
}

func TestLateTimerCannotBeToldFromAnEarlyOne(t *testing.T) {
	left := errors.New("the client left")
	for name, tc := range map[string]struct {
		happen     func(*deadlineContext, context.CancelCauseFunc)
		err, cause error
	}{
		"time passes":     {func(*deadlineContext, context.CancelCauseFunc) { time.Sleep(time.Second) }, context.DeadlineExceeded, context.DeadlineExceeded},
		"the parent ends": {func(_ *deadlineContext, cancel context.CancelCauseFunc) { cancel(left) }, context.Canceled, left},
		"time passes, and then the request ends": {
			func(c *deadlineContext, _ context.CancelCauseFunc) { time.Sleep(time.Second + 1); c.end() }, context.DeadlineExceeded, context.DeadlineExceeded,
		},
		"the parent ends, and then the request": {
			func(c *deadlineContext, cancel context.CancelCauseFunc) { cancel(left); c.end() }, context.Canceled, left,
		},
		"the request ends": {func(c *deadlineContext, _ context.CancelCauseFunc) { c.end() }, context.Canceled, context.Canceled},
	} {
		for _, awaited := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				parent, cancel := context.WithCancelCause(t.Context())
				defer cancel(nil)
				c := new(deadlineContext)
				c.start(parent, time.Second, new(untied))
				var ctx context.Context = c
				if awaited {
					child, stop := context.WithCancel(c)
					defer stop()
					ctx = child
				}
				if err := ctx.Err(); err != nil {
					t.Fatal(err)
				}
				tc.happen(c, cancel)
				if awaited {
					time.Sleep(tieDelay)
				}
				synctest.Wait()
				if !errors.Is(context.Cause(ctx), tc.cause) || !errors.Is(ctx.Err(), tc.err) {
					t.Fatalf("%s, awaited %v: got %v because of %v", name, awaited, ctx.Err(), context.Cause(ctx))
				}
				<-ctx.Done()
			})
		}
	}
}

func TestPrintingAContextReadsNothingThatChanges(t *testing.T) {
	c := new(Call)
	c.tags.Operation, c.Context = "pay", &c.deadline
	c.deadline.start(t.Context(), time.Hour, new(untied))
	defer c.deadline.end()
	go c.Done()
	if got := fmt.Sprint(c); got != "poolgate.Request(pay)" {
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
