package httpgate_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/httpgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// holder returns how the gate sees a call with ctx.
func (r rig) holder(ctx context.Context) poolgate.Holder {
	defer Got(r.gate.Acquire(ctx)).Release()
	return r.gate.Holders()[0]
}

func TestCallWithNoContextHasTheLabelsOfItsRequest(t *testing.T) {
	r, other, none := newRig(t, httpgate.Config{}), newRig(t, httpgate.Config{}), context.Background()
	labels := func(h poolgate.Holder) string {
		if strings.HasPrefix(h.Operation, "httpgate_test.") {
			h.Operation = "its call site"
		}
		return fmt.Sprintf("%s, %s, %s", h.Operation, h.Class, h.Tenant)
	}
	const unlabelled = "its call site, default, "
	work := httpgate.Work{Operation: "pay", Class: poolgate.Critical, Tenant: "acme"}
	send(r.Route(work)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		Equal(t, "no context", labels(r.holder(none)), "pay, critical, acme")
		Equal(t, "on another gate", labels(other.holder(none)), "pay, critical, acme")
		Equal(t, "a class of its own", labels(r.holder(poolgate.WithClass(none, poolgate.Batch))), "pay, batch, acme")
		Equal(t, "a request of its own", labels(r.holder(poolgate.WithRequest(none))), unlabelled)
		var wg sync.WaitGroup
		wg.Go(func() { Equal(t, "another goroutine", labels(r.holder(none)), unlabelled) })
		wg.Wait()
		Must(t, r.gate.Update(func(c *poolgate.Config) {
			c.Callers = map[string]poolgate.Class{"github.com/poolgate/poolgate/httpgate_test.rig.holder": poolgate.Admin}
		}))
		Equal(t, "a rule for its caller", labels(r.holder(none)), "pay, admin, acme")
	})), "POST", "/", "Poolgate-Class", "batch")
	Equal(t, "after the request", labels(other.holder(none)), unlabelled)
}

func TestRequestsAtOnceKeepTheirOwnLabels(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, httpgate.Config{Classify: func(req *http.Request) httpgate.Work { return httpgate.Work{Tenant: req.URL.RawQuery} }})
		var wg sync.WaitGroup
		defer wg.Wait()
		for i := range 3000 {
			wg.Go(func() {
				send(r.Wrap(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
					time.Sleep(time.Duration(1+i*7%3000) * time.Microsecond) // each at a time of its own, in no order
					Equal(t, "the tenant", r.holder(context.Background()).Tenant, fmt.Sprint(i))
				})), "GET", fmt.Sprint("/?", i))
			})
		}
	})
}

func TestWriteWithNoContextRunsAfterTheClientAndTheTimeoutHaveGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, httpgate.Config{Timeout: time.Second})
		var wg sync.WaitGroup
		defer wg.Wait()
		for range 4 {
			wg.Go(func() { OK(t, r.query(t.Context(), 5*time.Second)) })
		}
		synctest.Wait()
		ctx, leave := context.WithCancel(t.Context())
		time.AfterFunc(100*ms, leave)
		began := time.Now()
		r.Wrap(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
			OK(t, errors.Join(r.query(context.Background(), ms), r.query(context.Background(), ms)))
		})).ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, "POST", "/", nil))
		Equal(t, "the time until both had run", time.Since(began), 5*time.Second+2*ms)
	})
}

func TestRefusalOfACallWithNoContextReachesTheClient(t *testing.T) {
	r := newRig(t, httpgate.Config{})
	h := r.Wrap(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, r.refused(context.Background()).Error(), http.StatusInternalServerError)
	}))
	Equal(t, "a read", send(h, "GET", "/").Code, 503)
	Equal(t, "a write", send(h, "POST", "/").Code, 500)
}

// feeds notes the operation of its query.
type feeds struct {
	rig
	withContext bool
	operation   string
}

func (f *feeds) get(_ http.ResponseWriter, r *http.Request) {
	ctx := context.Background()
	if f.withContext {
		ctx = r.Context()
	}
	f.operation = f.holder(ctx).Operation
}

func TestRoutesKeepTheirNamesBehindANestedMux(t *testing.T) {
	f := &feeds{rig: newRig(t, httpgate.Config{})}
	route := func(pattern string, h http.Handler) http.Handler {
		mux := http.NewServeMux()
		mux.Handle(pattern, h)
		return mux
	}
	passes := func(h http.Handler) http.Handler { return http.HandlerFunc(h.ServeHTTP) }
	copies := func(h http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { h.ServeHTTP(w, r.WithContext(r.Context())) })
	}
	const pattern, function = "GET /v1/feeds/{id}", "httpgate_test.(*feeds).get"
	get := http.HandlerFunc(f.get)
	api := route(pattern, get)
	for name, tc := range map[string]struct {
		h    http.Handler
		want string
	}{
		"directly":              {f.Wrap(route("/v1/", api)), pattern},
		"behind middleware":     {f.Wrap(route("/v1/", passes(api))), pattern},
		"with no outer mux":     {f.Wrap(passes(api)), pattern},
		"behind a copy":         {f.Wrap(route("/v1/", copies(api))), function},
		"wrapped in the middle": {route("/v1/", f.Wrap(copies(api))), function},
		"wrapped again":         {f.Wrap(route("/v1/", copies(f.Wrap(api)))), pattern},
		"stripped":              {f.Wrap(route("/v1/", http.StripPrefix("/v1", f.Wrap(route("GET /feeds/{id}", get))))), pattern},
		"stripped in part":      {f.Wrap(route("/v1/feeds/", http.StripPrefix("/v1", f.Wrap(route("GET /feeds/{id}", get))))), pattern},
		"three deep":            {f.Wrap(route("/v1/", route("/v1/feeds/", copies(api)))), function},
		"no mux behind":         {f.Wrap(route("/v1/", copies(get))), "/v1/"},
		"named by the server":   {f.Route(httpgate.Work{Operation: "api/"})(route("/v1/", f.Wrap(api))), "api/"},
	} {
		for _, f.withContext = range []bool{false, true} {
			send(tc.h, "GET", "/v1/feeds/secret")
			Equal(t, fmt.Sprint(name, ", with a context: ", f.withContext), f.operation, tc.want)
		}
	}
}

// nest calls f from under many frames, as an ORM and its hooks do.
//
//go:noinline
func nest(frames int, f func()) {
	if frames == 0 {
		f()
		return
	}
	nest(frames-1, f)
}

func (f *feeds) note()                                    { f.operation = f.holder(context.Background()).Operation }
func (f *feeds) list(http.ResponseWriter, *http.Request)  { nest(60, f.note) }
func (f *feeds) count(http.ResponseWriter, *http.Request) { nest(60, f.note) }

func TestHandlerNamesLastAndAreNeverAnothers(t *testing.T) {
	f := &feeds{rig: newRig(t, httpgate.Config{})}
	api, mux := http.NewServeMux(), http.NewServeMux()
	api.HandleFunc("/v1/closure", func(http.ResponseWriter, *http.Request) { f.note() })
	api.HandleFunc("/v1/list", f.list)
	api.HandleFunc("/v1/count", f.count)
	mux.HandleFunc("/v1/", func(w http.ResponseWriter, r *http.Request) { api.ServeHTTP(w, r.WithContext(r.Context())) })
	send(f.Wrap(mux), "GET", "/v1/closure")
	Equal(t, "a closure", f.operation, "httpgate_test."+t.Name())
	for _, path := range []string{"/v1/list", "/v1/count"} {
		send(f.Wrap(mux), "GET", path)
		Equal(t, "far below "+path, f.operation, "/v1/")
	}
}

func TestRedirectNamesNoOperationAfterItsPath(t *testing.T) {
	f := &feeds{rig: newRig(t, httpgate.Config{})}
	mux := http.NewServeMux()
	mux.HandleFunc("/users/{name}/", f.get)
	audited := f.Wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mux.ServeHTTP(w, r)
		f.note()
	}))
	for _, method := range []string{"GET", "CONNECT"} {
		if send(audited, method, "/users/secret"); strings.Contains(f.operation, "secret") {
			t.Errorf("%s: the operation is %q", method, f.operation)
		}
	}
}

func TestMarkStartedNeedsNoContext(t *testing.T) {
	r := newRig(t, httpgate.Config{})
	w := send(r.Wrap(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		httpgate.MarkRepeatable(req.Context())
		httpgate.MarkStarted(context.Background())
		httpgate.Error(w, req, r.refused(context.Background()))
	})), "POST", "/")
	Equal(t, "the status", w.Code, 500)
}

func TestRouteBehindANestedMuxIsShedBeforeItsHandlerAndAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, httpgate.Config{Timeout: 500 * ms})
		var inside atomic.Int32
		api, mux := http.NewServeMux(), http.NewServeMux()
		mux.Handle("/v1/", api)
		api.HandleFunc("/v1/version", func(http.ResponseWriter, *http.Request) {})
		api.HandleFunc("/v1/orders", func(_ http.ResponseWriter, req *http.Request) {
			if r.query(req.Context(), 40*ms) != nil {
				inside.Add(1)
			}
		})
		var wg sync.WaitGroup
		for i := range 1200 {
			if time.Sleep(4 * ms); i == 600 {
				inside.Store(0)
			}
			wg.Go(func() { send(r.Wrap(mux), "GET", "/v1/orders") })
			Equal(t, "a route with no query", send(r.Wrap(mux), "GET", "/v1/version").Code, 200)
		}
		wg.Wait()
		if early := r.Stats()[poolgate.Default].RefusedEarly; early < 300 || inside.Load() > 40 {
			t.Errorf("%d were refused before the handler, and lately %d in it", early, inside.Load())
		}
	})
}

func TestFailureAfterTheTimeoutIs504(t *testing.T) {
	stopped := errors.New("pq: canceling statement due to user request")
	for name, tc := range map[string]struct {
		takes  time.Duration
		answer func(http.ResponseWriter, *http.Request)
		want   int
	}{
		"the context's error": {time.Second, func(w http.ResponseWriter, r *http.Request) { httpgate.Error(w, r, context.DeadlineExceeded) }, 504},
		"the driver's error":  {time.Second, func(w http.ResponseWriter, r *http.Request) { httpgate.Error(w, r, stopped) }, 504},
		"flattened":           {time.Second, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) }, 504},
		"a status of its own": {time.Second, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) }, 502},
		"a late success":      {time.Second, func(http.ResponseWriter, *http.Request) {}, 200},
		"a statement's limit": {ms, func(w http.ResponseWriter, r *http.Request) { httpgate.Error(w, r, poolgate.ErrStatementLimit) }, 504},
		"in time":             {ms, func(w http.ResponseWriter, r *http.Request) { httpgate.Error(w, r, stopped) }, 500},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, httpgate.Config{Timeout: time.Second})
			w := send(r.Wrap(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
				OK(t, r.query(req.Context(), tc.takes))
				tc.answer(w, req)
			})), "POST", "/")
			Equal(t, name, w.Code, tc.want)
			Equal(t, name+": Retry-After", w.Header().Get("Retry-After"), "")
		})
	}
}

func TestGateSaysOnceWhatWouldHelp(t *testing.T) {
	none := context.Background()
	handle := func(r rig, work httpgate.Work, h func()) {
		send(r.Route(work)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { h() })), "GET", "/")
	}
	for want, call := range map[string]func(r rig){
		"put httpgate": func(r rig) { _ = r.query(none, 100*ms) },
		"set the middleware's Config.Timeout": func(r rig) {
			handle(r, httpgate.Work{}, func() { _ = r.query(none, 100*ms) })
		},
		"pass them the request's context": func(r rig) {
			handle(r, httpgate.Work{}, func() {
				var wg sync.WaitGroup
				wg.Go(func() { _ = r.query(none, 100*ms) })
				wg.Wait()
			})
		},
		"": func(r rig) { handle(r, httpgate.Work{Timeout: time.Minute}, func() { _ = r.query(none, 100*ms) }) },
	} {
		synctest.Test(t, func(t *testing.T) {
			var log strings.Builder
			r := newRig(t, httpgate.Config{})
			Must(t, r.gate.Update(func(c *poolgate.Config) { c.Logger = slog.New(slog.NewTextHandler(&log, nil)) }))
			for range 2 {
				var wg sync.WaitGroup
				for range 150 {
					wg.Go(func() { call(r) })
				}
				wg.Wait()
			}
			synctest.Wait()
			Has(t, log.String(), want)
			Equal(t, "lines logged for "+want, strings.Count(log.String(), "most waiting"), min(1, len(want)))
		})
	}
}
