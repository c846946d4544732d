// Package echogate puts httpgate's middleware on version 5 of echo. The module
// contrib/echo4 is for version 4.
package echogate

import (
	"net/http"

	"github.com/labstack/echo/v5"

	"github.com/poolgate/poolgate/httpgate"
)

// innermostKey holds the request as the last guard passed it on. Only that one knows all that was declared of it.
const innermostKey = "poolgate.request"

// Middleware is for the Use method of a server or a group, and names each request after its route.
func Middleware(guard *httpgate.Middleware) echo.MiddlewareFunc { return Route(guard, httpgate.Work{}) }

// Route is [Middleware] for one route or group. What work sets overrides Config.Classify.
func Route(guard *httpgate.Middleware, work httpgate.Work) echo.MiddlewareFunc {
	wrap := guard.Route(work)
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			response, err := echo.UnwrapResponse(c.Response())
			if err != nil {
				return err
			}
			outer := c.Request()
			if c.Path() != "" {
				outer.Pattern = httpgate.Pattern(outer.Method, c.Path())
			}
			defer c.SetRequest(outer) // whose context has not ended
			wrap(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				// echo answers for an error only once all middleware has returned.
				c.Set(innermostKey, r)
				response.Before(func() {
					if innermost, ok := c.Get(innermostKey).(*http.Request); ok {
						response.Status = httpgate.Status(innermost.Context(), response.Header(), response.Status, err)
					}
				})
				c.SetRequest(r)
				err = next(c)
			})).ServeHTTP(c.Response(), outer)
			return err
		}
	}
}
