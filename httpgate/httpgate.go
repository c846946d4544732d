// Package httpgate is net/http middleware for a service whose database is
// behind a gate. It labels each request, refuses it before its handler runs
// when it has no chance, and turns a handler's failure after a refusal into
// 503 with Retry-After, but only if the request is declared safe to send again.
package httpgate

import (
	"cmp"
	"context"
	"net/http"
	"reflect"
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
	// extends one that the request already has. Zero means none.
	Timeout time.Duration
	// MaxInFlight bounds the handlers that run at once in each class. Retries,
	// hedges and clients that lowered their class may fill only three quarters
	// of a bound. A class with no entry is bounded only by the gate's queue.
	MaxInFlight map[poolgate.Class]int
}

// Work describes a request. A class, operation or tenant that is left empty
// keeps the one in the request's context.
type Work struct {
	Class poolgate.Class
	// Operation names the request in stats and limits. Empty means the pattern
	// of its route, where that is known. A request with no name is not refused
	// early for overload, since it may never need the database.
	Operation string
	Tenant    string
	// Timeout replaces [Config.Timeout]. A negative one means none, for uploads
	// and streams.
	Timeout time.Duration
	// Idempotent says that the handler makes a repeat harmless, as with the
	// idempotent package. GET, HEAD and OPTIONS requests are always taken to be.
	// An Idempotency-Key header is not enough, as the handler may ignore it.
	Idempotent bool
	// Degrades says that the handler has an answer when the gate refuses, such
	// as a cached one. It then runs even while its class is shedding.
	Degrades bool
}

// ClassStats describes the requests of one class. Totals count from the start.
type ClassStats struct {
	// InFlight is how many handlers are running.
	InFlight int
	// Every request is one of an original, a retry, and a hedge: a copy that
	// arrived while another with its idempotency key was in flight.
	Originals, Retries, Hedges uint64
	// RefusedEarly counts the requests whose handler never ran, and
	// RefusedInside those whose handler failed after a refusal.
	RefusedEarly, RefusedInside uint64
}

// Middleware guards handlers. All that it wraps share its bounds and counts.
// It is safe for concurrent use, and starts no goroutine.
type Middleware struct {
	door     *inbound.Door
	classify func(*http.Request) Work
	timeout  time.Duration
}

// New returns middleware for handlers that use gate.
func New(gate *poolgate.Gate, cfg Config) (*Middleware, error) {
	door, err := inbound.New("httpgate", gate, cfg.Timeout, cfg.MaxInFlight)
	if err != nil {
		return nil, err
	}
	return &Middleware{door: door, classify: cfg.Classify, timeout: cfg.Timeout}, nil
}

// Wrap guards a handler or a whole router. Keep health and admin endpoints
// outside it. If next is an [http.ServeMux], [Config.Classify] sees the
// pattern of the request's route in its Pattern field.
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
	target := g.next
	if mux, ok := target.(*http.ServeMux); ok {
		// For a redirect the mux may report a path of the client's choosing.
		if h, pattern := mux.Handler(r); reflect.TypeOf(h) != redirect {
			target, r.Pattern = h, pattern
		}
	}
	rw := &writer{ResponseWriter: w}
	_, rw.call.Forwards = target.(*guarded)
	g.middleware.serve(rw, r, g.middleware.describe(r, g.work), g.next)
}

var redirect = reflect.TypeOf(http.RedirectHandler("", 0))

func (m *Middleware) describe(r *http.Request, route Work) inbound.Work {
	var w Work
	if m.classify != nil {
		w = m.classify(r)
	}
	return inbound.Work{
		Class:      cmp.Or(route.Class, w.Class),
		Operation:  cmp.Or(route.Operation, w.Operation),
		Tenant:     cmp.Or(route.Tenant, w.Tenant),
		Timeout:    cmp.Or(route.Timeout, w.Timeout, m.timeout),
		Idempotent: route.Idempotent || w.Idempotent || changesNothing(r),
		Degrades:   route.Degrades || w.Degrades,
	}
}

// changesNothing goes by the method that the client sent. A handler may pass its
// request on as a GET, so at a second guard the method says nothing.
func changesNothing(r *http.Request) bool {
	return (r.Method == http.MethodGet || r.Method == http.MethodHead || r.Method == http.MethodOptions) && !inbound.Guarded(r.Context())
}

func (m *Middleware) serve(rw *writer, r *http.Request, work inbound.Work, next http.Handler) {
	ctx := &rw.call
	err := m.door.Enter(r.Context(), ctx, work, r.Pattern, func(name string) []string { return r.Header[name] })
	defer rw.call.End()
	if err != nil {
		writeError(ctx, rw.ResponseWriter, err)
		return
	}
	inner := &rw.request
	*inner = *r.WithContext(ctx)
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
	next.ServeHTTP(rw, inner)
}

// Stats returns the counts of each class that has had a request.
func (m *Middleware) Stats() map[poolgate.Class]ClassStats { return inbound.Stats[ClassStats](m.door) }

// MarkRepeatable says that the client may send the request of ctx again, because
// the handler has done nothing that a repeat would do twice. A failure after a
// refusal is then answered as on an idempotent route. Call it before you answer.
func MarkRepeatable(ctx context.Context) { inbound.MarkRepeatable(ctx) }

// MarkStarted says that the request of ctx is about to have an effect outside
// the database, such as a charge to a card. From then on the gate treats it as
// one that has had a connection, and does not shed it. It also overrules
// [MarkRepeatable], whichever is called first.
func MarkStarted(ctx context.Context) { inbound.MarkStarted(ctx) }
