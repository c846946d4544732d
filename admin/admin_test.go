package admin_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/diagnosis"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

const (
	token, readToken = "full-0123456789abcdef", "read-0123456789abcdef"
	pauseBatch       = `{"kind":"pause_class","target":"batch","for_seconds":60,"owner":"on-call","reason":"test"}`
)

type rig struct {
	t       testing.TB
	gate    *poolgate.Gate
	manager *config.Manager
	handler http.Handler
}

func newRig(t testing.TB, cfg poolgate.Config) *rig {
	cfg.Logger = slog.New(slog.DiscardHandler)
	gate, err := poolgate.New(cfg)
	Must(t, err)
	t.Cleanup(gate.Close)
	manager, err := config.Manage(gate, config.Options{})
	Must(t, err)
	t.Cleanup(manager.Close)
	handler, err := admin.New(manager, admin.Config{
		Token: token + "\n", ReadToken: readToken, Instance: "wallet-1",
		Authorize: func(r *http.Request) (admin.Access, string) {
			if cookie, err := r.Cookie("user"); err == nil {
				return admin.Full, cookie.Value
			}
			return admin.Denied, ""
		},
	})
	Must(t, err)
	t.Cleanup(handler.Close)
	return &rig{t, gate, manager, handler}
}

// send calls a route with the full token, and then with the headers given.
func (r *rig) send(route, body string, headers ...string) *httptest.ResponseRecorder {
	method, path, _ := strings.Cut(route, " ")
	req := httptest.NewRequest(method, "/ops/api/v1/"+path, strings.NewReader(body))
	req.RemoteAddr = "127.0.0.1:1234"
	for _, header := range append([]string{"Authorization:Bearer " + token, "Content-Type:application/json"}, headers...) {
		name, value, _ := strings.Cut(header, ":")
		req.Header.Set(name, value)
	}
	w := httptest.NewRecorder()
	r.handler.ServeHTTP(w, req)
	return w
}

func get[T any](r *rig, path string) (reply T) {
	if w := r.send("GET "+path, ""); w.Code != http.StatusOK || json.Unmarshal(w.Body.Bytes(), &reply) != nil {
		r.t.Fatalf("%s: %d %s", path, w.Code, w.Body)
	}
	return reply
}

var changes = []string{"overrides", "overrides/clear", "operations/cancel", "phase", "config", "config/rollback", "config/end-trial", "config/reload"}

func TestNobodyIsAnsweredWithoutAToken(t *testing.T) {
	r := newRig(t, poolgate.Config{})
	routes := []string{"GET status", "GET history", "GET report", "GET config", "GET nothing", "GET "}
	for _, change := range changes {
		routes = append(routes, "POST "+change)
		if w := r.send("POST "+change, pauseBatch, "Authorization:Bearer "+readToken); w.Code != http.StatusForbidden {
			t.Errorf("%s with the read-only token: %d", change, w.Code)
		}
	}
	for _, route := range routes {
		for _, credentials := range []string{"", "Bearer ", "Bearer " + token[:16], "Basic " + token} {
			if w := r.send(route, pauseBatch, "Authorization:"+credentials); w.Code != http.StatusUnauthorized || strings.Contains(w.Body.String(), "wallet-1") {
				t.Errorf("%s with %q: %d", route, credentials, w.Code)
			}
		}
	}
	if w := r.send("GET status", "", "Authorization:bearer "+readToken); !strings.Contains(w.Body.String(), `"can_change":false`) {
		t.Error(w.Body)
	}
	for _, options := range []admin.Config{{}, {Token: " "}, {Token: "short"}, {Token: token, ReadToken: token}} {
		if _, err := admin.New(r.manager, options); err == nil {
			t.Errorf("%+v was accepted", options)
		}
	}
}

func TestBrowsersMayNotGuessAReplysType(t *testing.T) {
	r := newRig(t, poolgate.Config{})
	for _, route := range []string{"GET status", "GET nothing", "GET "} {
		Equal(t, route+": X-Content-Type-Options", r.send(route, "").Header().Get("X-Content-Type-Options"), "nosniff")
	}
}

func TestChangesThatMustFailChangeNothing(t *testing.T) {
	r := newRig(t, poolgate.Config{})
	cookie := []string{"Authorization:", "Cookie:user=lee"}
	for _, c := range []struct {
		route, body string
		headers     []string
		status      int
		says        string
	}{
		{"POST overrides", pauseBatch, append(cookie, "Sec-Fetch-Site:cross-site"), 403, "another site"},
		{"POST overrides", pauseBatch, append(cookie, "Origin:http://elsewhere.test"), 403, "another site"},
		{"POST overrides", pauseBatch, append(cookie, "Content-Type:text/plain"), 415, "application/json"},
		{"GET overrides", pauseBatch, nil, 405, "method"},
		{"POST overrides", pauseBatch + "{}", nil, 400, "one JSON object"},
		{"POST overrides", strings.Replace(pauseBatch, "for_seconds", "for", 1), nil, 400, "unknown field"},
		{"POST overrides", strings.Replace(pauseBatch, "60", "0", 1), nil, 400, "needs for_seconds"},
		{"POST overrides", strings.Replace(pauseBatch, "60", "1e300", 1), nil, 400, "at most 168h"},
		{"POST overrides", `{"kind":"resize","conns":99999999999999999999}`, nil, 400, `"conns is 99999999999999999999; want a whole number from 1 to a million"`},
		{"POST overrides", `{"kind":"resize","conns":2.5}`, nil, 400, `"conns is 2.5; want a whole number`},
		{"POST overrides", `{"kind":"resize","conns":"5"}`, nil, 400, `"conns must be a number, without quotes"`},
		{"POST phase", `{"for_seconds":1e999}`, nil, 400, `"for_seconds is 1e999, which is out of range"`},
		{"POST overrides", `{"owner":7}`, nil, 400, `"owner must be text in quotes"`},
		{"POST overrides", `{"publish":"yes"}`, nil, 400, `"publish must be true or false"`},
		{"POST overrides", `[]`, nil, 400, `"the body is not a JSON object"`},
		{"POST overrides", strings.Replace(pauseBatch, "test", "", 1), nil, 400, "needs a reason"},
		{"POST overrides", strings.Repeat(" ", adminapi.MaxRequestSize) + pauseBatch, nil, 413, "2 MiB"},
		{"POST overrides/clear", `{"id":"x","owner":"o","reason":"r"}`, nil, 404, "not found"},
		{"POST operations/cancel", `{"operation":"export","owner":"o"}`, nil, 400, "needs a reason"},
		{"POST operations/cancel", `{"operation":" ","owner":"o","reason":"r"}`, nil, 400, "needs the name of an operation"},
		{"POST config", `{"text":"\nmax_wait: 3","owner":"o","reason":"r"}`, nil, 400, "config:2: max_wait"},
		{"POST config", `{"owner":"o","reason":"r"}`, nil, 400, "is empty"},
	} {
		if w := r.send(c.route, c.body, c.headers...); w.Code != c.status || !strings.Contains(w.Body.String(), c.says) {
			t.Errorf("%s %.80s %v: %d %s", c.route, c.body, c.headers, w.Code, w.Body)
		}
	}
	if events := r.manager.Status().Events; len(events) > 0 {
		t.Error(events)
	}
	r.send("POST overrides", pauseBatch, append(cookie, "Sec-Fetch-Site:same-origin")...)
	if got := r.manager.Status().Overrides; len(got) != 1 || got[0].Owner != "lee" {
		t.Errorf("got %+v, want one override owned by the authorizer's user", got)
	}
}

type hidden string

func (hidden) LogValue() slog.Value { return slog.StringValue("[hidden]") }

func TestNoSecretIsShown(t *testing.T) {
	r := newRig(t, poolgate.Config{Conns: poolgate.ConnConfig{ControlDSN: "postgres://u:hunter2@db"}})
	card := slog.Any("card", hidden("hunter2"))
	_, err := r.gate.Acquire(poolgate.WithLabels(t.Context(), card, slog.Group("order", card)))
	Must(t, err)
	if text := r.send("GET config", "").Body.String() + r.send("GET status", "").Body.String(); strings.Contains(text, "hunter2") ||
		!strings.Contains(text, "[hidden]") || !strings.Contains(text, "max_conns") {
		t.Error(text)
	}
}

// offer starts a call at each interval until the test ends.
func (r *rig) offer(name string, class poolgate.Class, every, hold, deadline time.Duration) {
	base := poolgate.WithClass(poolgate.WithOperation(r.t.Context(), name), class)
	go func() {
		for ; base.Err() == nil; time.Sleep(every) {
			go func() {
				ctx, cancel := context.WithTimeout(base, deadline)
				defer cancel()
				if lease, err := r.gate.Acquire(ctx); err == nil {
					defer lease.Release()
					select {
					case <-time.After(hold):
					case <-base.Done():
					}
				}
			}()
		}
	}()
	r.t.Cleanup(func() { time.Sleep(every) })
}

const ms = time.Millisecond

func TestSentenceNamesTheBottleneck(t *testing.T) {
	web := func(r *rig) { r.offer("web", poolgate.Default, 10*ms, 20*ms, 500*ms) }
	override := func(r *rig, from, to string) { r.send("POST overrides", strings.Replace(pauseBatch, from, to, 1)) }
	for _, c := range []struct {
		kind  diagnosis.Kind
		level diagnosis.Level
		says  string
		stage func(*rig)
	}{
		{diagnosis.None, "ok", "of 10 connections in use", func(*rig) {}},
		{diagnosis.PoolFull, "trouble", "calls are refused", func(r *rig) { r.offer("web", poolgate.Default, ms, 20*ms, 500*ms) }},
		{diagnosis.SlowWork, "trouble", `"report" holds`, func(r *rig) { r.offer("report", poolgate.Default, 20*ms, time.Second, 3*time.Second) }},
		{diagnosis.SlowWork, "notice", `"export" holds`, func(r *rig) { r.offer("export", poolgate.Batch, 20*ms, 400*ms, 3*time.Second) }},
		{diagnosis.Leak, "trouble", "look leaked", func(r *rig) { r.offer("lost", poolgate.Critical, 10*ms, time.Hour, time.Hour) }},
		{diagnosis.Operator, "notice", "paused work (batch)", func(r *rig) {
			override(r, "", "")
			r.offer("export", poolgate.Batch, 20*ms, 400*ms, time.Second)
		}},
		{diagnosis.Capped, "trouble", `"web" has been held to its cap of 1`, func(r *rig) {
			override(r, `"pause_class","target":"batch"`, `"cap_operation","target":"web","conns":1`)
		}},
		{diagnosis.BreakerOpen, "trouble", "breaker is open", func(r *rig) { override(r, `"pause_class","target":"batch"`, `"force_breaker","target":"open"`) }},
		{diagnosis.Draining, "trouble", "draining", func(r *rig) { override(r, `"pause_class","target":"batch"`, `"drain"`) }},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, poolgate.Config{MaxConns: 10})
			web(r)
			c.stage(r)
			time.Sleep(12*time.Second + ms/2)
			// In fake time this also shows that the answer waits for no connection.
			asked := time.Now()
			if b := get[adminapi.Status](r, "status").Bottleneck; b.Kind != c.kind || b.Level != c.level || !strings.Contains(b.Sentence, c.says) || time.Since(asked) > 0 {
				t.Errorf("want %s, %s: got %+v", c.kind, c.level, b)
			}
		})
	}
}

func TestRatesAndHistoryCoverTheRecentPast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, poolgate.Config{MaxConns: 10})
		time.Sleep(10 * time.Minute)
		r.offer("web", poolgate.Default, 10*ms, 20*ms, time.Second)
		time.Sleep(6500 * ms)
		s := get[adminapi.Status](r, "status")
		Equal(t, "goodput, busy and hold", fmt.Sprintf("%.0f %.0f %v", s.Recent.Goodput, s.Operations[0].Recent.Busy, s.Operations[0].Recent.Hold.Mean), "100 2 20ms")
		points := get[[]adminapi.Point](r, "history")
		if len(points) != 300 || points[0].Goodput != 0 || points[299].Goodput < 99 {
			t.Errorf("%d points, the last %+v", len(points), points[len(points)-1])
		}
		if after := get[[]adminapi.Point](r, "history?after="+points[297].Time.UTC().Format(time.RFC3339Nano)); len(after) != 2 {
			t.Errorf("%d points after the third from last", len(after))
		}
	})
}

func TestReportSaysWhatObserveModeWouldHaveRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, poolgate.Config{Mode: poolgate.Observe, Operations: map[string]poolgate.OperationConfig{"export": {Blocked: true}}})
		r.offer("web", poolgate.Default, 10*ms, ms, time.Second)
		r.offer("export", poolgate.Batch, 100*ms, ms, time.Second)
		time.Sleep(995 * ms)
		report := get[adminapi.Report](r, "report")
		if len(report.Operations) != 1 || report.Operations[0].WouldRefuse[poolgate.ReasonBlocked] != 10 || report.Admitted != 110 {
			t.Errorf("%+v", report)
		}
	})
}

func FuzzRequest(f *testing.F) {
	f.Add(uint8(0), pauseBatch)
	f.Add(uint8(2), `{"phase":"normal","for_seconds":1,"owner":"o","reason":"r"}`)
	f.Add(uint8(3), `{"text":"max_conns: 3","trial_seconds":5,"owner":"o","reason":"r"}`)
	f.Fuzz(func(t *testing.T, route uint8, body string) {
		r := newRig(t, poolgate.Config{})
		w := r.send("POST "+changes[int(route)%len(changes)], body)
		if !json.Valid(w.Body.Bytes()) || w.Code >= 500 || w.Code != http.StatusOK && len(r.manager.Status().Events) > 0 {
			t.Fatalf("%d %s", w.Code, w.Body)
		}
		Must(t, r.gate.Config().Validate())
		get[adminapi.Status](r, "status")
	})
}

func ExampleNew() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 20}) // or pool.Gate()
	if err != nil {
		panic(err)
	}
	manager, err := config.Manage(gate, config.Options{})
	if err != nil {
		panic(err)
	}
	defer manager.Close()
	handler, err := admin.New(manager, admin.Config{Token: token}) // from a secret of yours
	if err != nil {
		panic(err)
	}
	defer handler.Close()
	mux := http.NewServeMux()
	mux.Handle("/poolgate/", handler)

	w := httptest.NewRecorder()
	mux.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/poolgate/api/v1/status", nil))
	fmt.Print(w.Code, " ", w.Body)
	// Output: 401 {"error":"the token is missing or wrong"}
}
