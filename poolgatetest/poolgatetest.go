// Package poolgatetest lets a unit test see what its code does when the gate
// refuses a call. It needs no database and no load.
//
// [NewPool] gives the code under test a *sql.DB, and [RefuseNext] or [Refuse] says
// which of its calls fail. Both work on any other gate too. Where the test has a
// mock in place of the database, have that return [Refusal].
package poolgatetest

import (
	"errors"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	engine "github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/sqlgate"
)

// NewPool returns a pool with no database behind it, which closes with the test.
// Each statement succeeds: a write affects one row, and a query returns none.
func NewPool(t testing.TB) *sqlgate.Pool {
	t.Helper()
	pool, err := sqlgate.New(empty{}, poolgate.Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { pool.Close() })
	return pool
}

// RefuseNext makes gate refuse the next call that asks it for a connection, in
// any mode. The test fails if it ends with no such call.
func RefuseNext(t testing.TB, gate *poolgate.Gate, reason poolgate.Reason) {
	t.Helper()
	stage(t, gate, "", reason)
}

// Refuse makes gate refuse each call of an operation until the test ends, in any
// mode. The operation is a route, a name given with [poolgate.WithOperation], or the
// function that makes the call, such as "store.(*Orders).Insert". A route's
// handler still runs. The test fails if it ends with no such call.
func Refuse(t testing.TB, gate *poolgate.Gate, operation string, reason poolgate.Reason) {
	t.Helper()
	if operation == "" {
		t.Fatal("poolgatetest: Refuse: the operation is empty; use RefuseNext for any call")
	}
	stage(t, gate, operation, reason)
}

func stage(t testing.TB, gate *poolgate.Gate, operation string, reason poolgate.Reason) {
	t.Helper()
	if gate == nil {
		t.Fatal("poolgatetest: the gate is nil; pass pool.Gate()")
	}
	g := (*engine.Gate)(gate)
	code, ok := g.CodeOf(func(err error) bool {
		refusal, ok := errors.AsType[*poolgate.Refusal](err)
		return ok && refusal.Reason == reason
	})
	if !ok {
		t.Fatalf("poolgatetest: no reason %q; want a constant such as poolgate.ReasonShedding", reason)
	}
	undo := g.Stage(&engine.Staged{Operation: operation, Reason: code})
	t.Cleanup(func() {
		t.Helper()
		switch {
		case undo() > 0:
		case operation == "":
			t.Error("poolgatetest: no call came to be refused")
		default:
			var seen []string
			for _, op := range gate.Stats().Operations {
				seen = append(seen, op.Name)
			}
			t.Errorf("poolgatetest: no call of %q came to be refused; the gate saw %q", operation, seen)
		}
	})
}

// Refusal returns an error like the gate's, for a mock to return. The middleware
// hears of it only if the handler passes it on, as to httpgate.Error.
func Refusal(reason poolgate.Reason) error {
	return &poolgate.Refusal{Reason: reason, Class: poolgate.Default, RetryAfter: time.Second}
}
