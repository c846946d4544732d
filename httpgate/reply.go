package httpgate

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/poolgate/poolgate/inbound"
)

// Error replies to a request that failed with err, without showing the error's
// text. After a refusal the status is 503 if the request is idempotent, or
// [MarkRepeatable] was called. Otherwise it is 500.
//
// A handler that answers with a 5xx status of its own gets the same status and
// headers from the middleware, and keeps its body.
func Error(w http.ResponseWriter, r *http.Request, err error) { writeError(r.Context(), w, err) }

func writeError(ctx context.Context, w http.ResponseWriter, err error) {
	if advice, refused := inbound.Explain(ctx, err); refused {
		http.Error(w, advice.Message(), announce(w.Header(), advice))
		return
	}
	http.Error(w, http.StatusText(http.StatusInternalServerError), http.StatusInternalServerError)
}

const refusalHeader = "Poolgate-Refusal"

// announce sets the headers for advice and returns the status. Clients and proxies
// take 503 or Retry-After as permission to repeat a request, so a half-done one gets neither.
func announce(h http.Header, advice inbound.Advice) int {
	h.Set(refusalHeader, string(advice.Reason))
	if !advice.Repeatable {
		h.Del("Retry-After")
		return http.StatusInternalServerError
	}
	h.Set("Retry-After", strconv.FormatInt(int64(advice.RetryAfter/time.Second)+1, 10))
	return http.StatusServiceUnavailable
}

// writer corrects the status of a failure that followed a refusal. It has the
// optional methods of the server's own writer, which handlers and routers look
// for by type assertion.
type writer struct {
	http.ResponseWriter
	ctx context.Context
}

func (w *writer) WriteHeader(status int) {
	if status >= http.StatusInternalServerError || status == http.StatusTooManyRequests {
		// With the header set, Error or a guard further in has decided already.
		if advice, refused := inbound.Explain(w.ctx, nil); refused && w.Header().Get(refusalHeader) == "" {
			status = announce(w.Header(), advice)
		}
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *writer) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *writer) WriteString(s string) (int, error) { return io.WriteString(w.ResponseWriter, s) }

func (w *writer) ReadFrom(r io.Reader) (int64, error) { return io.Copy(w.ResponseWriter, r) }

func (w *writer) Flush() { _ = w.FlushError() }

func (w *writer) FlushError() error { return http.NewResponseController(w.ResponseWriter).Flush() }

func (w *writer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return http.NewResponseController(w.ResponseWriter).Hijack()
}

// CloseNotify is deprecated, but gin's Context.Stream panics without it.
func (w *writer) CloseNotify() <-chan bool {
	if notifier, ok := w.ResponseWriter.(interface{ CloseNotify() <-chan bool }); ok {
		return notifier.CloseNotify()
	}
	return nil
}
