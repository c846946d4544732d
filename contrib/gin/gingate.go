// Package gingate puts httpgate's middleware on a gin engine.
package gingate

import (
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/poolgate/poolgate/httpgate"
)

// Middleware guards an engine or a group, and names each request after its route.
// The context with the request's deadline is c.Request.Context().
func Middleware(guard *httpgate.Middleware) gin.HandlerFunc { return Route(guard, httpgate.Work{}) }

// Route is [Middleware] for one route or group. What work sets overrides Config.Classify.
func Route(guard *httpgate.Middleware, work httpgate.Work) gin.HandlerFunc {
	wrap := guard.Route(work)
	return func(c *gin.Context) {
		outer, ran := c.Request, false
		if c.FullPath() != "" {
			outer.Pattern = outer.Method + " " + c.FullPath()
		}
		// Middleware further out must not be left with a context that has ended. It
		// keeps the writer, as it may be the one that answers for an error.
		defer func() { c.Request = outer }()
		wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			c.Request, c.Writer, ran = r, writer{c.Writer, w}, true
			c.Next()
		})).ServeHTTP(c.Writer, outer)
		if !ran {
			c.Abort()
		}
	}
}

// writer lets the middleware see the status.
type writer struct {
	gin.ResponseWriter
	guarded http.ResponseWriter
}

func (w writer) WriteHeader(status int) { w.guarded.WriteHeader(status) }

func (w writer) Unwrap() http.ResponseWriter { return w.guarded }
