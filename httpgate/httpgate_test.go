package httpgate_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/httpgate"
	"github.com/poolgate/poolgate/internal/gate/tags"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

type rig struct {
	*httpgate.Middleware
	gate *poolgate.Gate
}

func newRig(t testing.TB, cfg httpgate.Config) rig {
	gate := Got(poolgate.New(poolgate.Config{MaxConns: 5, Classes: map[poolgate.Class]poolgate.ClassConfig{
		"stuck":    {Paused: true, MaxWait: time.Millisecond},
		"later":    {Paused: true},
		"reserved": {Priority: 1, Reserve: 1},
	}}))
	t.Cleanup(gate.Close)
	return rig{Got(httpgate.New(gate, cfg)), gate}
}

func (r rig) query(ctx context.Context, hold time.Duration) error {
	lease, err := r.gate.Acquire(ctx)
	if err == nil {
		time.Sleep(hold)
		lease.Release()
	}
	return err
}

func (r rig) refused(ctx context.Context) error { return r.query(poolgate.WithClass(ctx, "stuck"), 0) }

// send takes headers as names and values in turn.
func send(h http.Handler, method, target string, headers ...string) *httptest.ResponseRecorder {
	req := httptest.NewRequest(method, target, nil)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	w := httptest.NewRecorder()
	h.ServeHTTP(w, req)
	return w
}

func TestOnlyARequestThatIsSafeToRepeatIsInvitedBack(t *testing.T) {
	nothing := func(context.Context, rig) {}
	wrote := func(ctx context.Context, r rig) { _ = r.query(ctx, 0) }
	// The write is still queued when the handler answers, and commits later.
	detached := func(ctx context.Context, r rig) {
		go func() { _ = r.query(poolgate.WithClass(poolgate.Detach(ctx), "later"), 0) }()
		for r.gate.Stats().Waiting == 0 {
			time.Sleep(time.Millisecond)
		}
	}
	marked := func(marks ...func(context.Context)) func(context.Context, rig) {
		return func(ctx context.Context, r rig) {
			wrote(ctx, r)
			for _, mark := range marks {
				mark(ctx)
			}
		}
	}
	for name, tc := range map[string]struct {
		method string
		work   httpgate.Work
		before func(context.Context, rig)
		want   int
	}{
		"nothing seen":                       {"POST", httpgate.Work{}, nothing, 500},
		"half done":                          {"POST", httpgate.Work{}, wrote, 500},
		"half-done PUT":                      {"PUT", httpgate.Work{}, wrote, 500},
		"half-done read":                     {"GET", httpgate.Work{}, wrote, 503},
		"half done, idempotent":              {"POST", httpgate.Work{Idempotent: true}, wrote, 503},
		"a write under a request of its own": {"POST", httpgate.Work{}, func(ctx context.Context, r rig) { wrote(poolgate.WithRequest(ctx), r) }, 500},
		"a detached write":                   {"POST", httpgate.Work{}, detached, 500},
		"said to be repeatable":              {"POST", httpgate.Work{}, marked(httpgate.MarkRepeatable), 503},
		"repeatable, then started":           {"POST", httpgate.Work{}, marked(httpgate.MarkRepeatable, httpgate.MarkStarted), 500},
		"started, then repeatable":           {"POST", httpgate.Work{}, marked(httpgate.MarkStarted, httpgate.MarkRepeatable), 500},
		"started, but idempotent":            {"POST", httpgate.Work{Idempotent: true}, marked(httpgate.MarkStarted), 503},
	} {
		for style, answer := range map[string]func(http.ResponseWriter, *http.Request, error){
			"Error": httpgate.Error,
			"flattened": func(w http.ResponseWriter, _ *http.Request, _ error) {
				http.Error(w, "oops", http.StatusInternalServerError)
			},
			"its own 503": func(w http.ResponseWriter, _ *http.Request, _ error) {
				w.Header().Set("Retry-After", "0")
				w.WriteHeader(http.StatusServiceUnavailable)
			},
			"its own 429": func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusTooManyRequests) },
		} {
			t.Run(name+"/"+style, func(t *testing.T) {
				r := newRig(t, httpgate.Config{})
				w := send(r.Route(tc.work)(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
					tc.before(req.Context(), r)
					answer(w, req, fmt.Errorf("paying: %w", r.refused(req.Context())))
				})), tc.method, "/", "Idempotency-Key", "a key proves nothing")
				seconds, _ := strconv.Atoi(w.Header().Get("Retry-After"))
				if _, has := w.Header()["Retry-After"]; w.Code != tc.want || has != (tc.want == 503) || has && seconds < 1 {
					t.Errorf("got %d with %v, want %d", w.Code, w.Header(), tc.want)
				}
				if w.Header().Get("Poolgate-Refusal") != "paused" || strings.Contains(w.Body.String(), "paying") {
					t.Errorf("got %v and %q; want the reason, and none of the error's text", w.Header(), w.Body)
				}
				Equal(t, "the counts", r.Stats()[poolgate.Default], httpgate.ClassStats{Originals: 1, RefusedInside: 1})
			})
		}
	}
}

func TestOtherAnswersAreLeftAlone(t *testing.T) {
	r := newRig(t, httpgate.Config{})
	for status, refusal := range map[int]bool{200: true, 404: true, 500: false, 503: false} {
		w := send(r.Wrap(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			if refusal {
				_ = r.refused(req.Context())
			}
			w.WriteHeader(status)
		})), "POST", "/")
		if w.Code != status || len(w.Header()) > 0 {
			t.Errorf("%d became %d with %v", status, w.Code, w.Header())
		}
	}
}

func TestWorkThatTheMiddlewareDidNotSeeIsNotInvitedBack(t *testing.T) {
	r := newRig(t, httpgate.Config{})
	refused := r.Wrap(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		httpgate.Error(w, req, r.refused(req.Context()))
	}))
	for name, h := range map[string]http.HandlerFunc{
		"a write further out": func(w http.ResponseWriter, req *http.Request) {
			_ = r.query(req.Context(), 0)
			refused.ServeHTTP(w, req)
		},
		"another context": func(w http.ResponseWriter, req *http.Request) {
			httpgate.Error(w, req, r.refused(context.Background()))
		},
		"some other error": func(w http.ResponseWriter, req *http.Request) { httpgate.Error(w, req, errors.New("secret")) },
	} {
		if w := send(r.Wrap(h), "POST", "/"); w.Code != 500 || strings.Contains(w.Body.String(), "secret") {
			t.Errorf("%s: got %d %q, want 500", name, w.Code, w.Body)
		}
	}
}

func TestRouteUnderTwoGuardsIsInvitedBackOnlyIfThatIsSafe(t *testing.T) {
	r := newRig(t, httpgate.Config{})
	if err := r.gate.Update(func(c *poolgate.Config) {
		c.Operations = map[string]poolgate.OperationConfig{"blocked": {Blocked: true}}
	}); err != nil {
		t.Fatal(err)
	}
	fails := http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		_ = r.refused(req.Context())
		w.WriteHeader(http.StatusInternalServerError)
	})
	mux := http.NewServeMux()
	mux.Handle("/declared", r.Route(httpgate.Work{Idempotent: true})(fails))
	mux.Handle("/undeclared", r.Wrap(fails))
	mux.Handle("/early", r.Route(httpgate.Work{Operation: "blocked"})(fails))
	mux.HandleFunc("/pay/{next}", func(w http.ResponseWriter, req *http.Request) {
		mux.ServeHTTP(w, httptest.NewRequestWithContext(req.Context(), "GET", "/"+req.PathValue("next"), nil))
	})
	for request, want := range map[string]int{
		"POST /declared": 503, "POST /undeclared": 500, "GET /undeclared": 503, "POST /early": 503,
		"POST /pay/early": 500, "POST /pay/undeclared": 500,
	} {
		method, path, _ := strings.Cut(request, " ")
		if w := send(r.Wrap(mux), method, path); w.Code != want || (w.Header().Get("Retry-After") != "") != (want == 503) {
			t.Errorf("%s: got %d with %v, want %d", request, w.Code, w.Header(), want)
		}
	}
}

func TestStartedRequestIsNotTurnedAwayByADrain(t *testing.T) {
	for _, started := range []bool{false, true} {
		r := newRig(t, httpgate.Config{})
		send(r.Wrap(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
			if started {
				httpgate.MarkStarted(req.Context())
			}
			err := errors.Join(r.gate.Update(func(c *poolgate.Config) { c.Draining = true }), r.query(req.Context(), 0))
			if (err == nil) != started {
				t.Errorf("started is %v: got %v", started, err)
			}
		})), "POST", "/")
	}
}

func TestRequestsAreLabelledAndAClientCanOnlyLowerItsClass(t *testing.T) {
	r := newRig(t, httpgate.Config{Classify: func(req *http.Request) httpgate.Work {
		w := httpgate.Work{Tenant: req.Header.Get("Tenant")}
		if req.Pattern == "GET /export/{month}" {
			w.Class = poolgate.Batch
		}
		return w
	}})
	var seen poolgate.Holder
	mux := http.NewServeMux()
	for _, pattern := range []string{"GET /export/{month}", "GET /orders/{id}"} {
		mux.HandleFunc(pattern, func(_ http.ResponseWriter, req *http.Request) {
			defer Got(r.gate.Acquire(req.Context())).Release()
			seen = r.gate.Holders()[0]
		})
	}
	for _, tc := range []struct {
		path, asked string
		want        poolgate.Class
	}{
		{"/orders/7", "", poolgate.Default},
		{"/orders/7", "critical", poolgate.Default},
		{"/orders/7", "admin", poolgate.Default},
		{"/orders/7", "reserved", poolgate.Default},
		{"/orders/7", "Batch", poolgate.Batch},
		{"/export/7", "default", poolgate.Batch},
		{"/export/7", "no such class", poolgate.Batch},
	} {
		send(r.Wrap(mux), "GET", tc.path, "Poolgate-Class", tc.asked, "Tenant", "acme")
		if seen.Class != tc.want || seen.Tenant != "acme" || !strings.HasPrefix(seen.Operation, "GET "+tc.path[:8]+"{") {
			t.Errorf("%s as %q: got %#v, want class %s", tc.path, tc.asked, seen, tc.want)
		}
	}
	if got := r.Stats(); len(got) != 2 {
		t.Errorf("clients added classes: %v", got)
	}
}

func TestLoweringItsClassFreesAClientOfNoLimit(t *testing.T) {
	for _, tc := range []struct {
		own  poolgate.ClassConfig
		want poolgate.Class
	}{
		{poolgate.ClassConfig{Paused: true}, "trial"},
		{poolgate.ClassConfig{MaxConns: 1}, "trial"},
		{poolgate.ClassConfig{MaxHold: time.Hour}, "trial"},
		{poolgate.ClassConfig{MaxStatement: time.Second}, "trial"},
		{poolgate.ClassConfig{MaxStatement: time.Hour}, poolgate.Batch},
	} {
		gate := Got(poolgate.New(poolgate.Config{MaxConns: 5, Classes: map[poolgate.Class]poolgate.ClassConfig{
			"trial": tc.own, poolgate.Batch: {MaxStatement: time.Minute},
		}}))
		t.Cleanup(gate.Close)
		var got poolgate.Class
		guard := Got(httpgate.New(gate, httpgate.Config{})).Route(httpgate.Work{Class: "trial", Degrades: true})
		send(guard(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
			got = poolgate.Class(tags.From(req.Context()).Class)
		})), "GET", "/", "Poolgate-Class", "batch")
		Equal(t, fmt.Sprintf("the class under %+v", tc.own), got, tc.want)
	}
}

func TestTimeoutNeverExtendsADeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, httpgate.Config{Timeout: time.Second})
		for _, tc := range []struct{ route, own, want time.Duration }{
			{0, time.Hour, time.Second},
			{time.Minute, time.Hour, time.Minute},
			{-1, time.Hour, time.Hour},
			{0, time.Millisecond, time.Millisecond},
		} {
			ctx, cancel := context.WithTimeout(t.Context(), tc.own)
			start := time.Now()
			r.Route(httpgate.Work{Timeout: tc.route})(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
				<-req.Context().Done()
			})).ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, "GET", "/", nil))
			cancel()
			Equal(t, fmt.Sprintf("the handler's time under %+v", tc), time.Since(start), tc.want)
		}
	})
}

func TestBoundOnRequestsInFlightIsPerClassAndRefusesRepeatsFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, httpgate.Config{MaxInFlight: map[poolgate.Class]int{poolgate.Default: 4}})
		slow := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { time.Sleep(time.Second) })
		var wg sync.WaitGroup
		admitted := func(h http.Handler, headers ...string) bool {
			var refused atomic.Bool
			wg.Go(func() { refused.Store(send(h, "POST", "/", headers...).Code == 503) })
			synctest.Wait()
			return !refused.Load()
		}
		h := r.Wrap(slow)
		for i, step := range []struct{ got, want bool }{
			{admitted(h, "Idempotency-Key", "k"), true},
			{admitted(h, "Idempotency-Key", "k"), true},
			{admitted(h), true},
			{admitted(h, "Idempotency-Key", "k"), false},
			{admitted(h, "X-Envoy-Attempt-Count", "2"), false},
			{admitted(h), true},
			{admitted(h), false},
			{admitted(h, "Poolgate-Class", "batch"), false},
			{admitted(r.Route(httpgate.Work{Class: poolgate.Critical})(slow)), true},
			{r.gate.SetMode(poolgate.Observe) == nil && admitted(h), true},
		} {
			Equal(t, fmt.Sprint("admitted at step ", i), step.got, step.want)
		}
		wg.Wait()
		Equal(t, "the counts", r.Stats()[poolgate.Default], httpgate.ClassStats{Originals: 6, Retries: 1, Hedges: 2, RefusedEarly: 4})
		if s := r.gate.Stats(); s.Refused[poolgate.ReasonInFlight] != 4 || s.WouldRefuse[poolgate.ReasonInFlight] != 1 {
			t.Errorf("the gate counts %v, and %v in observe mode", s.Refused, s.WouldRefuse)
		}
	})
}

func TestPanicFreesItsPlace(t *testing.T) {
	r := newRig(t, httpgate.Config{})
	defer func() {
		if p, n := recover(), r.Stats()[poolgate.Default].InFlight; p != "boom" || n != 0 {
			t.Errorf("recovered %v with %d in flight", p, n)
		}
	}()
	send(r.Wrap(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic("boom") })), "GET", "/")
}

func TestOverloadIsShedBeforeTheHandlerAndRepeatsGoFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, httpgate.Config{Timeout: 500 * time.Millisecond, Classify: func(req *http.Request) httpgate.Work {
			return httpgate.Work{Degrades: req.URL.RawQuery == "cached"}
		}})
		mux := http.NewServeMux()
		mux.HandleFunc("/static", func(http.ResponseWriter, *http.Request) {})
		mux.HandleFunc("/orders", func(w http.ResponseWriter, req *http.Request) {
			w.Header().Set("Ran", "yes")
			if err := r.query(req.Context(), 20*time.Millisecond); err != nil && req.URL.RawQuery == "" {
				httpgate.Error(w, req, err)
			}
		})
		h := r.Wrap(mux)
		var wg sync.WaitGroup
		var mu sync.Mutex
		counts := map[string]int{}
		// Four connections serve 200 a second. Figures are from the last 2 s of 5.
		for i := range 5000 {
			time.Sleep(time.Millisecond)
			kind, target, retries := "original", "/orders", "0"
			switch {
			case i%100 == 0:
				kind, target = "static", "/static"
			case i%100 == 1:
				kind, target = "cached", "/orders?cached"
			case i%2 == 0:
				kind, retries = "retry", "1"
			}
			wg.Go(func() {
				w := send(h, "GET", target, "X-Retry-Count", retries)
				mu.Lock()
				defer mu.Unlock()
				if i >= 3000 {
					counts[fmt.Sprint(kind, " ", w.Code)]++
					counts[fmt.Sprint(w.Code, " ran ", w.Header().Get("Ran"))]++
				}
			})
		}
		wg.Wait()
		if counts["original 200"]+counts["retry 200"] < 350 || counts["retry 200"] > counts["original 200"]*2/3 {
			t.Errorf("want the pool kept busy, with originals: %v", counts)
		}
		if counts["503 ran "] < 1000 || counts["503 ran yes"] > counts["503 ran "]/10 {
			t.Errorf("want nearly every refusal made before the handler: %v", counts)
		}
		if counts["static 200"] != 20 || counts["cached 200"] != 20 {
			t.Errorf("want every request served that can do without the database: %v", counts)
		}
	})
}

func TestBadConfigNamesTheField(t *testing.T) {
	gate := newRig(t, httpgate.Config{}).gate
	for want, cfg := range map[string]httpgate.Config{
		"Timeout is -1s":             {Timeout: -time.Second},
		`names the class "exports"`:  {MaxInFlight: map[poolgate.Class]int{"exports": 1}},
		`MaxInFlight["batch"] is -1`: {MaxInFlight: map[poolgate.Class]int{poolgate.Batch: -1}},
	} {
		_, err := httpgate.New(gate, cfg)
		Says(t, err, want)
	}
	if _, err := httpgate.New(nil, httpgate.Config{}); err == nil {
		t.Error("a nil gate was accepted")
	}
}

func TestLoweredClientNeitherEscapesItsBoundNorFillsAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, httpgate.Config{MaxInFlight: map[poolgate.Class]int{poolgate.Default: 4, poolgate.Batch: 100}})
		// The route is guarded twice, as under a router that is guarded as a whole.
		h := r.Wrap(r.Wrap(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { time.Sleep(time.Second) })))
		var wg sync.WaitGroup
		defer wg.Wait()
		for _, asked := range []string{"batch", "batch", "batch", "batch", "batch", ""} {
			wg.Go(func() { send(h, "POST", "/", "Poolgate-Class", asked) })
			synctest.Wait()
		}
		if got := r.Stats(); len(got) != 1 || got[poolgate.Default] != (httpgate.ClassStats{InFlight: 4, Originals: 6, RefusedEarly: 2}) {
			t.Errorf("got %+v, want three lowered requests and the other one in flight, each counted once as default", got)
		}
	})
}

func TestClientCannotNameAnOperation(t *testing.T) {
	r := newRig(t, httpgate.Config{Classify: func(req *http.Request) httpgate.Work {
		if strings.Contains(req.Pattern, "secret") {
			t.Errorf("%s %s has the pattern %q", req.Method, req.URL.Path, req.Pattern)
		}
		return httpgate.Work{}
	}})
	mux := http.NewServeMux()
	mux.Handle("/reset/{token}/", http.NotFoundHandler())
	for _, method := range []string{"GET", "CONNECT"} {
		for _, path := range []string{"/reset/secret", "/reset//secret", "/reset/secret/"} {
			send(r.Wrap(mux), method, path)
		}
	}
}
