package inbound

import (
	"strings"
	"time"

	"github.com/poolgate/poolgate"
)

// Work is what the application says about a request. A class, operation or tenant
// that is left empty keeps the one in the request's context.
type Work struct {
	Class poolgate.Class
	// Operation names the request in stats and limits. Empty means its route,
	// where that is known. A request with no name is not shed before its handler
	// runs, since it may never need the database.
	Operation string
	Tenant    string
	// Timeout replaces Config.Timeout. A negative one means none, for uploads and
	// streams.
	Timeout time.Duration
	// Idempotent says that the handler makes a repeat harmless, as with the
	// idempotent package. HTTP GET, HEAD and OPTIONS are always taken to be.
	// An Idempotency-Key header is not enough, as the handler may ignore it.
	Idempotent bool
	// Degrades says that the handler has an answer when the gate refuses, such
	// as a cached one. It then runs even while its class is shedding.
	Degrades bool
}

// Request is what an adapter can tell from its protocol. Every field is optional.
type Request struct {
	// Route names the operation, unless Work or the context does. It is a pattern
	// or a method name, and never a path that the client chose.
	Route string
	// Method and Path tell apart the routes behind a Route that is empty, or is a
	// prefix such as "/v1/". They are never shown.
	Method, Path string
	// Pattern is where a router behind such a Route writes the pattern that it picks.
	// It is read on the handler's goroutine, at each call to the database.
	Pattern *string
	// Header returns the values of a header, given its name as net/http spells it.
	// It is how the guard finds retries, hedges and a class that the client lowered.
	Header func(name string) []string
	// ReadOnly says that the protocol defines the request to change nothing, as
	// with GET. It counts only at the first guard that the request meets, since a
	// handler may pass its request on under another method.
	ReadOnly bool
	// Forwards says that the handler is only another guard. A request which that
	// one refuses has then done nothing, and may be sent again.
	Forwards bool
}

func (r *Request) header(name string) string {
	if r.Header != nil {
		if values := r.Header(name); len(values) > 0 {
			return strings.TrimSpace(values[0])
		}
	}
	return ""
}
