// Package httpgate is net/http middleware for a service whose database is
// behind a gate. It labels each request, refuses it before its handler runs
// when it has no chance, and turns a handler's failure after a refusal into
// 503 with Retry-After, but only if the request is declared safe to send again.
//
// Handlers need not pass the request's context to the database. A call that a
// handler's own goroutine makes counts as its request's all the same, and is
// neither cancelled nor refused because the client has left.
package httpgate

import (
	"cmp"
	"context"
	"net/http"
	"reflect"
	"strings"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/inbound"
)

// Config configures a [Middleware]. The zero value is ready to use.
type Config struct {
	// Classify describes a request. It must not take the class from anything
	// that the client is free to choose. A client can lower its own class, and
	// only lower it, with the header Poolgate-Class.
	Classify func(*http.Request) Work
	// Timeout gives a deadline to a request whose Work has none. It never
	// extends one that the request already has. Zero means none. Set it to how
	// long your clients wait.
	Timeout time.Duration
	// MaxInFlight bounds the handlers that run at once in each class. Retries,
	// hedges and clients that lowered their class may fill only three quarters
	// of a bound. A class with no entry is bounded only by the gate's queue.
	MaxInFlight map[poolgate.Class]int
}

// Work describes a request: its Class, Operation, Tenant and Timeout, whether it
// is Idempotent, and whether its handler Degrades. The operation is by default the
// pattern of its route. [inbound.Work] explains each field.
type Work = inbound.Work

// ClassStats counts the requests of one class. [inbound.ClassStats] explains each field.
type ClassStats = inbound.ClassStats

// Middleware guards handlers. All that it wraps share its bounds and counts.
// It is safe for concurrent use, and starts no goroutine.
type Middleware struct {
	guard    *inbound.Guard
	classify func(*http.Request) Work
}

// New returns middleware for handlers that use gate.
func New(gate *poolgate.Gate, cfg Config) (*Middleware, error) {
	guard, err := inbound.New(gate, inbound.Config{Adapter: "httpgate", Timeout: cfg.Timeout, MaxInFlight: cfg.MaxInFlight})
	if err != nil {
		return nil, err
	}
	return &Middleware{guard: guard, classify: cfg.Classify}, nil
}

// Wrap guards a handler or a whole router. Keep health and admin endpoints
// outside it. If next is an [http.ServeMux], [Config.Classify] sees the
// pattern of the request's route in its Pattern field. To have it see those of a
// mux behind that one, wrap that mux too.
func (m *Middleware) Wrap(next http.Handler) http.Handler { return m.Route(Work{})(next) }

// Route returns middleware like [Middleware.Wrap] for one route or group of
// routes. What work sets overrides [Config.Classify].
func (m *Middleware) Route(work Work) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler { return &guarded{m, work, next} }
}

// guarded is a handler behind the middleware.
type guarded struct {
	middleware *Middleware
	work       Work
	next       http.Handler
}

func (g *guarded) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	target, routed := g.next, false
	if mux, ok := target.(*http.ServeMux); ok {
		// For a redirect the mux may report a path of the client's choosing.
		if h, pattern := mux.Handler(r); reflect.TypeOf(h) != redirect {
			// Unless there are wildcards to set or to clear, the mux has nothing more to do.
			routed = r.Pattern == "" && r.RequestURI != "*" && !strings.Contains(pattern, "{")
			target, r.Pattern = h, pattern
		}
	}
	_, forwards := target.(*guarded)
	work := g.describe(r)
	x := new(struct { // in one allocation
		writer  writer
		request http.Request
	})
	inner, picked := &x.request, &x.request.Pattern
	if r.Method == http.MethodConnect {
		picked = nil // a mux that redirects one gives the client's path as the pattern
	}
	ctx, end, err := g.middleware.guard.Enter(r.Context(), work, inbound.Request{
		Route:    r.Pattern,
		Method:   r.Method,
		Path:     r.URL.Path,
		Pattern:  picked,
		Header:   func(name string) []string { return r.Header[name] },
		ReadOnly: readOnly(r),
		Forwards: forwards,
	})
	defer end()
	if err != nil {
		Error(w, r.WithContext(ctx), err)
		return
	}
	x.request, x.writer = *r.WithContext(ctx), writer{w, ctx}
	// The server deletes the temporary files of the form that it finds on r,
	// and outer middleware looks there for the pattern.
	defer func() {
		if inner.MultipartForm != r.MultipartForm {
			r.MultipartForm = inner.MultipartForm
		}
		if inner.Pattern != r.Pattern {
			r.Pattern = inner.Pattern
		}
	}()
	if routed {
		serveRouted(target, &x.writer, inner)
	} else {
		g.next.ServeHTTP(&x.writer, inner)
	}
}

// serveRouted stands in the call stack for the mux that picked h, so that the gate does not take h for that mux.
func serveRouted(h http.Handler, w http.ResponseWriter, r *http.Request) { h.ServeHTTP(w, r) }

// Pattern names a route, for an adapter to put in a request's Pattern field. A route may
// take any method, so one that is not standard is left out, or clients could make up names.
func Pattern(method, path string) string {
	switch method {
	case http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch,
		http.MethodDelete, http.MethodConnect, http.MethodOptions, http.MethodTrace:
		return method + " " + path
	}
	return path
}

func readOnly(r *http.Request) bool {
	return r.Method == http.MethodGet || r.Method == http.MethodHead || r.Method == http.MethodOptions
}

var redirect = reflect.TypeOf(http.RedirectHandler("", 0))

// describe lays the route's Work over that of Classify.
func (g *guarded) describe(r *http.Request) Work {
	if g.middleware.classify == nil {
		return g.work
	}
	route, w := g.work, g.middleware.classify(r)
	return Work{
		Class:      cmp.Or(route.Class, w.Class),
		Operation:  cmp.Or(route.Operation, w.Operation),
		Tenant:     cmp.Or(route.Tenant, w.Tenant),
		Timeout:    cmp.Or(route.Timeout, w.Timeout),
		Idempotent: route.Idempotent || w.Idempotent,
		Degrades:   route.Degrades || w.Degrades,
	}
}

// Stats returns the counts of each class that has had a request.
func (m *Middleware) Stats() map[poolgate.Class]ClassStats { return m.guard.Stats() }

// MarkRepeatable says that the client may send the request of ctx again, because
// the handler has done nothing that a repeat would do twice. A failure after a
// refusal is then answered as on an idempotent route. Call it before you answer.
func MarkRepeatable(ctx context.Context) { inbound.MarkRepeatable(ctx) }

// MarkStarted says that the request of ctx is about to have an effect outside
// the database, such as a charge to a card. From then on the gate treats it as
// one that has had a connection, and does not shed it. It also overrules
// [MarkRepeatable], whichever is called first.
func MarkStarted(ctx context.Context) { inbound.MarkStarted(ctx) }
