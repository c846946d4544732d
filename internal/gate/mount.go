package gate

import (
	"slices"
	"strings"

	"github.com/poolgate/poolgate/internal/gate/stack"
)

// Mount describes an HTTP request whose route is not yet known, because the
// router that picks it lies behind other handlers.
type Mount struct {
	// Method and Path are the client's choice, so they tell routes apart but never name one.
	Method, Path string
	// Pattern is where a router that is handed this very request writes its route.
	// Only the visit's goroutine may read it.
	Pattern *string
	// Entered is what Pattern was at first.
	Entered string
}

// IsMount reports whether a route's pattern may have a router behind it.
func IsMount(pattern string) bool {
	return pattern == "" || strings.HasSuffix(pattern, "/") || strings.HasSuffix(pattern, "*") || strings.HasSuffix(pattern, "...}")
}

// routeNameLocked names the route of a call under a mount, as well as can be told. It
// reports whether other routes may have the same name.
func (l *Lease) routeNameLocked() (name string, shared bool) {
	m, name := l.visit.Mount, l.tags.Operation
	known := 0 // the muxes on the stack that the name accounts for
	if l.goroutine == l.visit.goroutine && m.Pattern != nil {
		// Entered may be the same pattern with a method before it.
		if method, same := strings.CutSuffix(m.Entered, *m.Pattern); *m.Pattern != "" && (!same || method != "" && !strings.HasSuffix(method, " ")) {
			name, known = *m.Pattern, 1
		}
	}
	if name == "" || !IsMount(name) {
		return name, name == ""
	}
	// A ServeMux that was handed a copy of the request keeps its pattern to itself.
	if h := l.gate.door.handlerOf(l.site); h.muxes > known && h.function != "" {
		return h.function, true
	}
	return name, true
}

// handler is what a call stack shows of the way from the middleware to a handler.
type handler struct {
	muxes    int    // that the middleware has not seen
	function string // the last that net/http called
}

func (d *door) handlerOf(s *site) handler {
	h, ok := d.handlers[s]
	if !ok {
		if len(d.handlers) >= maxSites || d.handlers == nil {
			d.handlers = map[*site]handler{}
		}
		h = findHandler(s.Functions, s.Certain)
		d.handlers[s] = h
	}
	return h
}

// findHandler takes a name only from the nearest functions, of which this many are certain.
func findHandler(functions []string, certain int) (h handler) {
	const serveMux = "net/http.(*ServeMux).ServeHTTP"
	if i := slices.IndexFunc(functions, func(f string) bool { return strings.HasSuffix(f, "/httpgate.(*guarded).ServeHTTP") }); i >= 0 {
		// The middleware has asked a mux that it calls itself for the route.
		if functions = functions[:i]; i > 0 && functions[i-1] == serveMux {
			h.muxes--
		}
	}
	for i, f := range functions {
		isMux := f == serveMux
		if isMux {
			h.muxes++
		}
		if (isMux || f == "net/http.HandlerFunc.ServeHTTP") && h.function == "" && i > 0 && i <= certain {
			h.function = stack.NameOf(strings.TrimSuffix(functions[i-1], "-fm"))
		}
	}
	return h
}
