package httpgate_test

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/httpgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/internal/testkit/versus"
)

func TestHandlersKeepTheServersFeatures(t *testing.T) {
	read := make(chan struct{})
	mux := http.NewServeMux()
	mux.HandleFunc("/flush", func(w http.ResponseWriter, _ *http.Request) {
		OK(t, http.NewResponseController(w).SetWriteDeadline(time.Now().Add(time.Minute)))
		Got(io.Copy(w, io.LimitReader(strings.NewReader("hello\n"), 6)))
		w.(http.Flusher).Flush()
		<-read
	})
	mux.HandleFunc("/hijack", func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := w.(http.Hijacker).Hijack()
		Got(io.WriteString(Got(conn, err), "HTTP/1.0 200 OK\r\n\r\nhello\n"))
		conn.Close()
	})
	server := httptest.NewServer(newRig(t, httpgate.Config{}).Wrap(mux))
	defer server.Close()
	defer close(read)
	for _, path := range []string{"/flush", "/hijack"} {
		res, err := server.Client().Get(server.URL + path)
		Must(t, err)
		if line, err := bufio.NewReader(res.Body).ReadString('\n'); line != "hello\n" {
			t.Errorf("%s: got %q, %v", path, line, err)
		}
		res.Body.Close()
	}
}

func TestUploadsLeaveNoTemporaryFile(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	server := httptest.NewServer(newRig(t, httpgate.Config{}).Wrap(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		OK(t, r.ParseMultipartForm(1))
	})))
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	Got(Got(form.CreateFormFile("file", "big")).Write(make([]byte, 1000)))
	form.Close()
	res, err := server.Client().Post(server.URL, form.FormDataContentType(), &body)
	Must(t, err)
	res.Body.Close()
	server.Close()
	if left := Got(os.ReadDir(dir)); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

// BenchmarkLoopback sends empty requests to one server, past the middleware and through it.
func BenchmarkLoopback(b *testing.B) {
	configured := httpgate.Config{
		Timeout: time.Second, MaxInFlight: map[poolgate.Class]int{poolgate.Critical: 1000},
		Classify: func(r *http.Request) httpgate.Work {
			return httpgate.Work{Class: poolgate.Critical, Tenant: r.Header.Get("Tenant")}
		},
	}
	empty := func(http.ResponseWriter, *http.Request) {}
	// A query asks for the channel.
	waits := func(_ http.ResponseWriter, r *http.Request) { r.Context().Done() }
	for _, tc := range []struct {
		name            string
		cfg             httpgate.Config
		handler         http.HandlerFunc
		routes, callers int
	}{
		{"defaults", httpgate.Config{}, empty, 1, 1},
		{"configured", configured, empty, 1, 1},
		{"waits", configured, waits, 1, 1},
		{"waits-1000-routes", configured, waits, 1000, 1},
		{"waits-80-callers", configured, waits, 1, 80},
	} {
		b.Run(tc.name, func(b *testing.B) {
			mux := http.NewServeMux()
			for i := range tc.routes {
				mux.HandleFunc("GET /"+strconv.Itoa(i)+"/{way}", tc.handler)
			}
			guarded := newRig(b, tc.cfg).Wrap(mux)
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if strings.HasSuffix(r.URL.Path, "/gated") {
					guarded.ServeHTTP(w, r)
				} else {
					mux.ServeHTTP(w, r)
				}
			}))
			defer server.Close()
			client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: tc.callers}}
			get := func(way string) versus.Call {
				return func(context.Context, int) error {
					res, err := client.Get(server.URL + "/" + strconv.Itoa(rand.N(tc.routes)) + way)
					if err != nil {
						return err
					}
					if res.StatusCode != http.StatusOK {
						err = errors.New(res.Status)
					}
					return errors.Join(err, res.Body.Close())
				}
			}
			versus.Run(b, tc.callers, get("/plain"), get("/gated"))
		})
	}
}

// BenchmarkMiddleware is the middleware's own cost, with no network. It serves a request
// by turns through the middleware, and with only the timer that a Timeout must have.
// It reports medians, over turns that are long enough to include the garbage collector.
func BenchmarkMiddleware(b *testing.B) {
	for _, name := range []string{"empty", "one-call", "one-call-nested"} {
		b.Run(name, func(b *testing.B) {
			r := newRig(b, httpgate.Config{Timeout: time.Second})
			mux := http.NewServeMux()
			mux.HandleFunc("GET /v1/feeds/{id}", func(http.ResponseWriter, *http.Request) {
				if name != "empty" {
					Got(r.gate.Acquire(context.Background())).Release()
				}
			})
			if api := mux; name == "one-call-nested" {
				mux = http.NewServeMux()
				mux.Handle("/v1/", api)
			}
			guarded, w, req := r.Wrap(mux), httptest.NewRecorder(), httptest.NewRequestWithContext(b.Context(), http.MethodGet, "/v1/feeds/7", nil)
			ways := [...]func(){
				func() {
					_, cancel := context.WithTimeout(req.Context(), time.Second)
					defer cancel()
					mux.ServeHTTP(w, req)
				},
				func() { guarded.ServeHTTP(w, req) },
			}
			const turn = 10000
			var without, added []float64
			for b.Loop() {
				var took [len(ways)]float64
				for _, i := range rand.Perm(len(ways)) {
					began := time.Now()
					for range turn {
						ways[i]()
					}
					took[i] = float64(time.Since(began)) / turn
				}
				without, added = append(without, took[0]), append(added, took[1]-took[0])
			}
			b.ReportMetric(0, "ns/op")
			for unit, values := range map[string][]float64{"ns-without": without, "ns-added": added} {
				slices.Sort(values)
				b.ReportMetric(values[len(values)/2], unit)
			}
		})
	}
}
