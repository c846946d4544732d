package contrib_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	echo4 "github.com/labstack/echo/v4"
	"github.com/labstack/echo/v5"

	"github.com/poolgate/poolgate"
	chigate "github.com/poolgate/poolgate/contrib/chi"
	echogate "github.com/poolgate/poolgate/contrib/echo"
	echo4gate "github.com/poolgate/poolgate/contrib/echo4"
	gingate "github.com/poolgate/poolgate/contrib/gin"
	"github.com/poolgate/poolgate/httpgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/poolgatetest"
)

// pay is a handler's work. Each router would answer its error with a 500.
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
		r.Use(chigate.Middleware(guard))
		r.Route("/orders", func(r chi.Router) { r.Post("/{id}", plainHandler(pay)) })
		return r
	},
	"chi, a subrouter": func(guard *httpgate.Middleware, pay pay) http.Handler {
		r := chi.NewRouter()
		r.Post("/{other}", http.NotFound)
		r.Route("/orders", func(r chi.Router) {
			r.Use(chigate.Middleware(guard))
			r.Post("/{id}", plainHandler(pay))
		})
		return r
	},
	"echo": func(guard *httpgate.Middleware, pay pay) http.Handler {
		e := echo.New()
		e.Use(echogate.Middleware(guard))
		e.POST("/orders/:id", func(c *echo.Context) error { return pay(c.Request().Context(), c.Param("id")) })
		return e
	},
	"echo, flattened": func(guard *httpgate.Middleware, pay pay) http.Handler {
		e := echo.New()
		e.POST("/orders/:id", func(c *echo.Context) error {
			if pay(c.Request().Context(), c.Param("id")) != nil {
				return c.JSON(http.StatusInternalServerError, "oops")
			}
			return nil
		}, echogate.Route(guard, httpgate.Work{}))
		return e
	},
	"echo 4": func(guard *httpgate.Middleware, pay pay) http.Handler {
		e := echo4.New()
		e.Use(echo4gate.Middleware(guard))
		e.POST("/orders/:id", func(c echo4.Context) error { return pay(c.Request().Context(), c.Param("id")) })
		return e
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
		r.Use(gingate.Middleware(guard))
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
			synctest.Test(t, func(t *testing.T) { checkAnswers(t, setup) })
		})
	}
}

func checkAnswers(t *testing.T, setup func(*httpgate.Middleware, pay) http.Handler) {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 1, MaxWait: time.Millisecond})
	Must(t, err)
	defer gate.Close()
	guard, err := httpgate.New(gate, httpgate.Config{Classify: func(r *http.Request) (work httpgate.Work) {
		if strings.HasSuffix(r.URL.Path, "/slow") {
			work.Timeout = time.Second
		}
		return work
	}})
	Must(t, err)
	runs := 0
	router := setup(guard, func(ctx context.Context, id string) error {
		runs++
		if id == "slow" {
			<-ctx.Done()
			return errors.New("the driver stopped the statement")
		}
		lease, err := gate.Acquire(context.Background())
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
	expect("slow", 504, 5)
	gate.Close()
	expect("early", 503, 5)
}

func TestOuterMiddlewareKeepsALiveContextAndSeesTheStatusThatWasSent(t *testing.T) {
	gate := Got(poolgate.New(poolgate.Config{}))
	defer gate.Close()
	guard := Got(httpgate.New(gate, httpgate.Config{Timeout: time.Hour}))
	var seen int
	after := func(r *http.Request, status int) { OK(t, r.Context().Err()); seen = status }

	gin.SetMode(gin.TestMode)
	g := gin.New()
	g.Use(func(c *gin.Context) { c.Next(); after(c.Request, c.Writer.Status()) }, gingate.Middleware(guard))
	g.GET("/", func(c *gin.Context) { httpgate.Error(c.Writer, c.Request, poolgate.ErrOverloaded) })

	e := echo.New()
	e.Use(func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			e.HTTPErrorHandler(c, next(c))
			after(c.Request(), Got(echo.UnwrapResponse(c.Response())).Status)
			return nil
		}
	}, echogate.Middleware(guard))
	e.GET("/", func(*echo.Context) error { return poolgate.ErrOverloaded })

	e4 := echo4.New()
	e4.Use(func(next echo4.HandlerFunc) echo4.HandlerFunc {
		return func(c echo4.Context) error {
			c.Error(next(c))
			after(c.Request(), c.Response().Status)
			return nil
		}
	}, echo4gate.Middleware(guard))
	e4.GET("/", func(echo4.Context) error { return poolgate.ErrOverloaded })

	for name, router := range map[string]http.Handler{"gin": g, "echo": e, "echo 4": e4} {
		w := httptest.NewRecorder()
		seen = 0
		router.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
		Equal(t, name+": the statuses sent and seen", [2]int{w.Code, seen}, [2]int{503, 503})
	}
}

// guardedTwice serves /pay under any method, with a guard on the router and another on the route.
func guardedTwice(guard *httpgate.Middleware, work httpgate.Work, pay pay) map[string]http.Handler {
	c := chi.NewRouter()
	c.Use(chigate.Middleware(guard))
	c.With(guard.Route(work)).Handle("/pay", plainHandler(pay))

	gin.SetMode(gin.TestMode)
	g := gin.New()
	g.Use(gingate.Middleware(guard))
	g.Any("/pay", gingate.Route(guard, work), gin.WrapF(plainHandler(pay)))

	e := echo.New()
	e.Use(echogate.Middleware(guard))
	e.Any("/pay", func(c *echo.Context) error { return pay(c.Request().Context(), "") }, echogate.Route(guard, work))

	e4 := echo4.New()
	e4.Use(echo4gate.Middleware(guard))
	e4.Any("/pay", func(c echo4.Context) error { return pay(c.Request().Context(), "") }, echo4gate.Route(guard, work))
	return map[string]http.Handler{"chi": c, "gin": g, "echo": e, "echo 4": e4}
}

func TestGuardOfTheRouteSaysWhetherToRepeat(t *testing.T) {
	gate := poolgatetest.NewPool(t).Gate()
	poolgatetest.Refuse(t, gate, "pay", poolgate.ReasonShedding)
	guard := Got(httpgate.New(gate, httpgate.Config{}))
	nothing := func(context.Context) {}
	for name, tc := range map[string]struct {
		work httpgate.Work
		mark func(context.Context)
		want int
	}{
		"idempotent": {httpgate.Work{Idempotent: true}, nothing, 503},
		"repeatable": {httpgate.Work{}, httpgate.MarkRepeatable, 503},
		"neither":    {httpgate.Work{}, nothing, 500},
	} {
		for router, h := range guardedTwice(guard, tc.work, func(ctx context.Context, _ string) error {
			tc.mark(ctx)
			_, err := gate.Acquire(poolgate.WithOperation(ctx, "pay"))
			return err
		}) {
			w := httptest.NewRecorder()
			h.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/pay", nil))
			Equal(t, router+", "+name, w.Code, tc.want)
		}
	}
}

func TestClientsCannotMakeUpOperations(t *testing.T) {
	gate := poolgatetest.NewPool(t).Gate()
	guard := Got(httpgate.New(gate, httpgate.Config{}))
	routers := guardedTwice(guard, httpgate.Work{}, nil)
	gate.Close() // so that each request is counted, as a refusal
	for router, h := range routers {
		h.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("MADEUP", "/pay", nil))
		h.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/MADEUP", nil))
		for _, op := range gate.Stats().Operations {
			if strings.Contains(op.Name, "MADEUP") {
				t.Fatalf("%s: an operation is named %q", router, op.Name)
			}
		}
	}
}
