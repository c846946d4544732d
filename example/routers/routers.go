// Package routers shows httpgate with chi and gin. Copy the function you need.
package routers

import (
	"cmp"
	"net/http"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"

	"github.com/poolgate/poolgate/httpgate"
)

// Chi returns middleware for the Use method of the top router, and names each
// request after its route. For one route, r.With(guard.Route(work)) needs no adapter.
func Chi(guard *httpgate.Middleware) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		guarded := guard.Wrap(next)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			// chi has yet to route the request. Going by any other path than it
			// will would let a client pick the route that Classify sees.
			route := chi.RouteContext(r.Context())
			method, path := cmp.Or(route.RouteMethod, r.Method), cmp.Or(route.RoutePath, r.URL.RawPath, r.URL.Path)
			if pattern := route.Routes.Find(chi.NewRouteContext(), method, path); pattern != "" {
				r.Pattern = method + " " + pattern
			}
			guarded.ServeHTTP(w, r)
		})
	}
}

// Gin returns middleware for an engine, a group or one route. Handlers must
// query with c.Request.Context().
func Gin(guard *httpgate.Middleware, work httpgate.Work) gin.HandlerFunc {
	return func(c *gin.Context) {
		if c.FullPath() != "" {
			c.Request.Pattern = c.Request.Method + " " + c.FullPath()
		}
		guard.Route(work)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			c.Request, c.Writer = r, ginWriter{c.Writer, w}
			c.Next()
		})).ServeHTTP(c.Writer, c.Request)
		c.Abort() // or gin would go on to the handler of a refused request
	}
}

// ginWriter lets the middleware see the status.
type ginWriter struct {
	gin.ResponseWriter
	guarded http.ResponseWriter
}

func (w ginWriter) WriteHeader(status int) { w.guarded.WriteHeader(status) }

func (w ginWriter) Unwrap() http.ResponseWriter { return w.guarded }
