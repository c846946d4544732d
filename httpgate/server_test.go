package httpgate_test

import (
	"bufio"
	"bytes"
	"io"
	"math/rand/v2"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/httpgate"
)

func TestHandlersKeepTheServersFeatures(t *testing.T) {
	read := make(chan struct{})
	mux := http.NewServeMux()
	mux.HandleFunc("/flush", func(w http.ResponseWriter, _ *http.Request) {
		if err := http.NewResponseController(w).SetWriteDeadline(time.Now().Add(time.Minute)); err != nil {
			t.Error(err)
		}
		must(io.Copy(w, io.LimitReader(strings.NewReader("hello\n"), 6)))
		w.(http.Flusher).Flush()
		<-read
	})
	mux.HandleFunc("/hijack", func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := w.(http.Hijacker).Hijack()
		must(io.WriteString(must(conn, err), "HTTP/1.0 200 OK\r\n\r\nhello\n"))
		conn.Close()
	})
	server := httptest.NewServer(newRig(t, httpgate.Config{}).Wrap(mux))
	defer server.Close()
	defer close(read)
	for _, path := range []string{"/flush", "/hijack"} {
		res, err := server.Client().Get(server.URL + path)
		if err != nil {
			t.Fatal(err)
		}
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
		if err := r.ParseMultipartForm(1); err != nil {
			t.Error(err)
		}
	})))
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	must(must(form.CreateFormFile("file", "big")).Write(make([]byte, 1000)))
	form.Close()
	res, err := server.Client().Post(server.URL, form.FormDataContentType(), &body)
	if err != nil {
		t.Fatal(err)
	}
	res.Body.Close()
	server.Close()
	if left := must(os.ReadDir(dir)); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

// BenchmarkLoopback sends empty requests to one server, by turns past the
// middleware and through it, so that drift in the machine's speed cancels out.
// It reports the median over the pairs of turns.
func BenchmarkLoopback(b *testing.B) {
	configured := httpgate.Config{
		Timeout: time.Second, MaxInFlight: map[poolgate.Class]int{poolgate.Critical: 1000},
		Classify: func(r *http.Request) httpgate.Work {
			return httpgate.Work{Class: poolgate.Critical, Tenant: r.Header.Get("Tenant")}
		},
	}
	empty := func(http.ResponseWriter, *http.Request) {}
	for _, tc := range []struct {
		name    string
		cfg     httpgate.Config
		handler http.HandlerFunc
	}{
		{"defaults", httpgate.Config{}, empty},
		{"configured", configured, empty},
		// As a query would, this handler starts the deadline's timer.
		{"configured-with-timer", configured, func(_ http.ResponseWriter, r *http.Request) { r.Context().Done() }},
	} {
		b.Run(tc.name, func(b *testing.B) {
			mux := http.NewServeMux()
			mux.HandleFunc("GET /{way}", tc.handler)
			guarded := newRig(b, tc.cfg).Wrap(mux)
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/gated" {
					guarded.ServeHTTP(w, r)
				} else {
					mux.ServeHTTP(w, r)
				}
			}))
			defer server.Close()
			turn := func(path string, requests int) float64 {
				start := time.Now()
				for range requests {
					res, err := server.Client().Get(server.URL + path)
					if err != nil || res.StatusCode != http.StatusOK {
						b.Fatal(res, err)
					}
					res.Body.Close()
				}
				return float64(time.Since(start)) / float64(requests)
			}
			var plain, added []float64
			for b.Loop() {
				// A fixed rhythm would fall into step with the garbage collector.
				var with, without float64
				if requests := 5 + rand.N(20); rand.N(2) == 0 {
					without, with = turn("/plain", requests), turn("/gated", requests)
				} else {
					with, without = turn("/gated", requests), turn("/plain", requests)
				}
				plain, added = append(plain, without), append(added, 100*(with/without-1))
			}
			slices.Sort(plain)
			slices.Sort(added)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(plain[len(plain)/2], "ns/plain-request")
			b.ReportMetric(added[len(added)/2], "%added")
		})
	}
}

// BenchmarkMiddleware is the middleware's own cost, with no network.
func BenchmarkMiddleware(b *testing.B) {
	h := newRig(b, httpgate.Config{Timeout: time.Second}).Wrap(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(b.Context(), http.MethodGet, "/", nil)
	b.ReportAllocs()
	for b.Loop() {
		h.ServeHTTP(w, r)
	}
}
