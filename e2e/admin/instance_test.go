package admin_test

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/stage"
)

const (
	token, readToken = "full-0123456789abcdef", "read-0123456789abcdéf"
	markup           = `<img src=x onerror="document.title='run'"></script><b id=injected>`
	noMarkupRan      = `!document.querySelector("img, #injected") && document.title.includes("wallet-1")`
)

// longestHeader is what the proxy in front of an instance lets through.
const longestHeader = 8 << 10

var quiet = slog.New(slog.DiscardHandler)

// instance serves the page of a gate beneath a prefix.
type instance struct {
	*config.Manager
	url string
	// down has a proxy answer for the instance, and unanswered counts those answers.
	down       atomic.Bool
	unanswered atomic.Int32
	edit       atomic.Pointer[func(*adminapi.Status)]
}

func newGate(t *testing.T, cfg poolgate.Config) *poolgate.Gate {
	cfg.Logger = quiet
	gate := Got(poolgate.New(cfg))
	t.Cleanup(gate.Close)
	return gate
}

func handlerOf(t testing.TB, m *config.Manager) http.Handler {
	handler, err := admin.New(m, admin.Config{Token: token, ReadToken: readToken, Instance: "wallet-1"})
	Must(t, err)
	t.Cleanup(handler.Close)
	return handler
}

func serve(t *testing.T, m *config.Manager) *instance {
	in, handler := &instance{Manager: m}, http.StripPrefix("/ops/pool/", handlerOf(t, m))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch edit := in.edit.Load(); {
		case in.down.Load() && strings.Contains(r.URL.Path, adminapi.Prefix):
			in.unanswered.Add(1)
			w.WriteHeader(http.StatusBadGateway)
		case len(r.Header.Get("Authorization")) > longestHeader:
			w.WriteHeader(http.StatusRequestHeaderFieldsTooLarge)
		case edit != nil && strings.HasSuffix(r.URL.Path, "/status"):
			var s adminapi.Status
			answer := httptest.NewRecorder()
			handler.ServeHTTP(answer, r)
			OK(t, json.Unmarshal(answer.Body.Bytes(), &s))
			(*edit)(&s)
			_ = json.NewEncoder(w).Encode(s) // the window may have closed
		default:
			handler.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	in.url = server.URL + "/ops/pool/"
	return in
}

// pretend changes every status from now on, for states that a real gate would not keep still.
func (in *instance) pretend(edit func(*adminapi.Status)) { in.edit.Store(&edit) }

func (in *instance) override(t *testing.T, kind config.Kind, target string, conns int) string {
	o, err := in.Override(config.Override{
		Kind: kind, Target: target, Conns: conns, Author: config.Author{Owner: "lee", Reason: "test"}, Expires: time.Now().Add(time.Hour),
	})
	Must(t, err)
	return o.ID
}

// visit returns a browser with full access to the page of a gate.
func visit(t *testing.T, gate *poolgate.Gate) (browser, *instance) {
	in, b := serve(t, stage.Manage(t, gate)), newBrowser(t)
	b.open(in.url + "#token=" + token)
	b.sees("#instance", "wallet-1")
	return b, in
}

// use makes one call, so that its operation and class are listed.
func use(t *testing.T, gate *poolgate.Gate, name string, class poolgate.Class) {
	Got(gate.Acquire(poolgate.WithClass(poolgate.WithOperation(t.Context(), name), class))).Release()
}

// offer makes short calls until the test ends.
func offer(t *testing.T, gate *poolgate.Gate, name string, class poolgate.Class) {
	base := poolgate.WithClass(poolgate.WithOperation(t.Context(), name), class)
	go func() {
		for ; base.Err() == nil; time.Sleep(50 * time.Millisecond) {
			ctx, cancel := context.WithTimeout(base, 50*time.Millisecond)
			if lease, err := gate.Acquire(ctx); err == nil {
				lease.Release()
			}
			cancel()
		}
	}()
}
