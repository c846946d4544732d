// Package chigate puts httpgate's middleware on a chi router.
package chigate

import (
	"cmp"
	"net/http"

	"github.com/go-chi/chi/v5"

	"github.com/poolgate/poolgate/httpgate"
)

// Middleware is for the Use method of a router, and names each request after
// its route. For one route, r.With(guard.Route(work)) needs no adapter.
func Middleware(guard *httpgate.Middleware) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		guarded := guard.Wrap(next)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if pattern := patternOf(r); pattern != "" {
				r.Pattern = pattern
			}
			guarded.ServeHTTP(w, r)
		})
	}
}

// patternOf finds the route that chi has yet to pick. Going by any other path than
// chi will would let a client pick the route that Classify sees.
func patternOf(r *http.Request) string {
	route := chi.RouteContext(r.Context())
	if route == nil || route.Routes == nil {
		return ""
	}
	method, path := cmp.Or(route.RouteMethod, r.Method), cmp.Or(route.RoutePath, r.URL.RawPath, r.URL.Path)
	if len(route.RoutePatterns) > 0 { // under a subrouter, RoutePath is only the rest, and Routes is still the top router
		path = cmp.Or(r.URL.RawPath, r.URL.Path)
	}
	if pattern := route.Routes.Find(chi.NewRouteContext(), method, path); pattern != "" {
		return method + " " + pattern
	}
	return ""
}
