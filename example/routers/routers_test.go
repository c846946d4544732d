package routers_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/example/routers"
	"github.com/poolgate/poolgate/httpgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// pay is a handler's work. Each handler flattens its error to a 500.
type pay func(ctx context.Context, id string) error

func plainHandler(pay pay) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if pay(r.Context(), r.PathValue("id")) != nil {
			http.Error(w, "oops", http.StatusInternalServerError)
		}
	}
}

var setups = map[string]func(*httpgate.Middleware, pay) http.Handler{
	"net/http": func(guard *httpgate.Middleware, pay pay) http.Handler {
		mux := http.NewServeMux()
		mux.Handle("POST /orders/{id}", plainHandler(pay))
		return guard.Wrap(mux)
	},
	"chi": func(guard *httpgate.Middleware, pay pay) http.Handler {
		r := chi.NewRouter()
		r.Use(routers.Chi(guard))
		r.Route("/orders", func(r chi.Router) { r.Post("/{id}", plainHandler(pay)) })
		return r
	},
	"chi, one route": func(guard *httpgate.Middleware, pay pay) http.Handler {
		r := chi.NewRouter()
		r.With(guard.Route(httpgate.Work{})).Post("/orders/{id}", plainHandler(pay))
		return r
	},
	"gin": func(guard *httpgate.Middleware, pay pay) http.Handler {
		gin.SetMode(gin.TestMode)
		r := gin.New()
		r.UseRawPath = true // as the others do
		r.Use(routers.Gin(guard, httpgate.Work{}))
		r.POST("/orders/:id", func(c *gin.Context) {
			if pay(c.Request.Context(), c.Param("id")) != nil {
				c.JSON(http.StatusInternalServerError, gin.H{"error": "oops"})
			}
		})
		return r
	},
}

func TestEveryRouterGivesTheSameAnswers(t *testing.T) {
	for name, setup := range setups {
		t.Run(name, func(t *testing.T) {
			gate, err := poolgate.New(poolgate.Config{MaxConns: 1, MaxWait: time.Millisecond})
			Must(t, err)
			defer gate.Close()
			guard, err := httpgate.New(gate, httpgate.Config{})
			Must(t, err)
			runs := 0
			router := setup(guard, func(ctx context.Context, id string) error {
				runs++
				lease, err := gate.Acquire(ctx)
				if err != nil {
					httpgate.MarkRepeatable(ctx)
					return err
				}
				defer lease.Release()
				if id == "twice" {
					_, err = gate.Acquire(ctx)
				}
				return err
			})
			expect := func(id string, status, wantRuns int) {
				t.Helper()
				w := httptest.NewRecorder()
				router.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/orders/"+id, nil))
				if invited := w.Header().Get("Retry-After") != ""; w.Code != status || invited != (status == 503) || runs != wantRuns {
					t.Errorf("%s: got %d with %v after %d runs, want %d after %d", id, w.Code, w.Header(), runs, status, wantRuns)
				}
			}
			expect("served", 200, 1)
			expect("a%2Fb", 200, 2) // one segment to every router
			expect("twice", 500, 3)
			if ops := gate.Stats().Operations; len(ops) != 1 || !strings.Contains(ops[0].Name, "/orders/") || !strings.Contains(ops[0].Name, "id") {
				t.Errorf("want one operation named after the route, got %d, the first %q", len(ops), ops[0].Name)
			}
			held, err := gate.Acquire(t.Context())
			Must(t, err)
			expect("refused", 503, 4)
			held.Release()
			gate.Close()
			expect("early", 503, 4)
		})
	}
}
