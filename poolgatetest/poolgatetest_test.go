package poolgatetest_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime"
	"sync"
	"testing"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/httpgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/poolgatetest"
)

func audit(db *sql.DB) error {
	_, err := db.Exec("insert into audit values ($1)", []string{"any type"})
	return err
}

func serve(h http.Handler, method, path string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(method, path, nil))
	return w
}

func TestPoolWorksWithNoDatabase(t *testing.T) {
	db := poolgatetest.NewPool(t).DB()
	Must(t, errors.Join(db.Ping(), audit(db)))
	tx := Got(db.BeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelSerializable}))
	Equal(t, "rows affected", Got(Got(tx.Exec("update t set a = @a", sql.Named("a", 1))).RowsAffected()), 1)
	Is(t, tx.QueryRow("select a from t").Scan(new(int)), sql.ErrNoRows)
	Must(t, tx.Commit())
}

func TestOnlyTheNextCallIsRefused(t *testing.T) {
	pool := poolgatetest.NewPool(t)
	for _, reason := range []poolgate.Reason{poolgate.ReasonQueueFull, poolgate.ReasonDeadline, poolgate.ReasonUnavailable, poolgate.ReasonInFlight} {
		poolgatetest.RefuseNext(t, pool.Gate(), reason)
		if refusal, ok := errors.AsType[*poolgate.Refusal](audit(pool.DB())); !ok || refusal.Reason != reason {
			t.Errorf("got %v, want a refusal for %s", refusal, reason)
		}
		OK(t, audit(pool.DB()))
	}
}

func TestOperationIsRefusedUntilItsTestEnds(t *testing.T) {
	pool := poolgatetest.NewPool(t)
	mux := http.NewServeMux()
	mux.HandleFunc("/orders", func(w http.ResponseWriter, _ *http.Request) {
		if audit(pool.DB()) != nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	h := Got(httpgate.New(pool.Gate(), httpgate.Config{})).Wrap(mux)
	for _, operation := range []string{"/orders", "poolgatetest_test.audit"} {
		t.Run(operation, func(t *testing.T) {
			poolgatetest.Refuse(t, pool.Gate(), operation, poolgate.ReasonShedding)
			Equal(t, "a read", serve(h, "GET", "/orders").Code, 503)
			Equal(t, "a write", serve(h, "POST", "/orders").Code, 500)
			OK(t, pool.DB().PingContext(poolgate.WithOperation(context.Background(), "another")))
		})
		Equal(t, "afterwards", serve(h, "GET", "/orders").Code, 200)
	}
}

func TestClosureIsRefusedByTheNameOfItsFunction(t *testing.T) {
	pool := poolgatetest.NewPool(t)
	poolgatetest.Refuse(t, pool.Gate(), "poolgatetest_test."+t.Name(), poolgate.ReasonShedding)
	func() {
		Is(t, pool.DB().PingContext(poolgate.WithOperation(t.Context(), "/orders")), poolgate.ErrOverloaded)
	}()
}

func TestErrorOfAMockIsAnsweredAsARefusal(t *testing.T) {
	guard := Got(httpgate.New(poolgatetest.NewPool(t).Gate(), httpgate.Config{}))
	for _, err := range []error{poolgate.ErrOverloaded, poolgatetest.Refusal(poolgate.ReasonShedding)} {
		h := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { httpgate.Error(w, r, fmt.Errorf("loading: %w", err)) })
		for name, tc := range map[string]struct {
			h      http.Handler
			method string
			want   int
		}{
			"a read":                     {guard.Wrap(h), "GET", 503},
			"a read, with no middleware": {h, "GET", 503},
			"an idempotent write":        {guard.Route(httpgate.Work{Idempotent: true})(h), "POST", 503},
			"any other write":            {guard.Wrap(h), "POST", 500},
		} {
			w := serve(tc.h, tc.method, "/")
			Equal(t, name, w.Code, tc.want)
			Equal(t, name+": the reason", w.Header().Get("Poolgate-Refusal"), "shedding")
		}
	}
}

// failing keeps the failure of a test.
type failing struct {
	testing.TB
	message string
}

func (f *failing) Error(args ...any)                 { f.message = fmt.Sprint(args...) }
func (f *failing) Errorf(format string, args ...any) { f.Error(fmt.Sprintf(format, args...)) }
func (f *failing) Fatal(args ...any)                 { f.Error(args...); runtime.Goexit() }
func (f *failing) Fatalf(format string, args ...any) { f.Fatal(fmt.Sprintf(format, args...)) }

func TestMistakesFailTheTest(t *testing.T) {
	const reason = poolgate.ReasonShedding
	pool := poolgatetest.NewPool(t)
	Must(t, pool.DB().PingContext(poolgate.WithOperation(t.Context(), "pay")))
	for want, stage := range map[string]func(testing.TB){
		"no call came": func(t testing.TB) { poolgatetest.RefuseNext(t, pool.Gate(), reason) },
		`no call of "pya" came to be refused; the gate saw ["pay"]`: func(t testing.TB) { poolgatetest.Refuse(t, pool.Gate(), "pya", reason) },
		"the operation is empty":                                    func(t testing.TB) { poolgatetest.Refuse(t, pool.Gate(), "", reason) },
		`no reason "busy"`:                                          func(t testing.TB) { poolgatetest.RefuseNext(t, pool.Gate(), "busy") },
		"the gate is nil":                                           func(t testing.TB) { poolgatetest.RefuseNext(t, nil, reason) },
	} {
		var f failing
		t.Run(want, func(t *testing.T) {
			f.TB = t
			var wg sync.WaitGroup
			wg.Go(func() { stage(&f) })
			wg.Wait()
		})
		Has(t, f.message, want)
	}
}
