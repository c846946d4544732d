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
	engine "github.com/poolgate/poolgate/internal/gate"
)

// Error replies to a request that failed with err, without showing the error's
// text. After a refusal the status is 503 if the request is idempotent, or
// [MarkRepeatable] was called. It is 504 if the request ran out of time for any
// other reason. Otherwise it is 500.
//
// A handler that answers with a 5xx status of its own gets the same status and
// headers from the middleware, and keeps its body.
func Error(w http.ResponseWriter, r *http.Request, err error) {
	ctx := r.Context()
	if advice, refused := inbound.Explain(ctx, err); refused {
		// With no middleware, as in a handler's unit test, only the method can tell.
		advice.Repeatable = advice.Repeatable || readOnly(r) && ctx.Value(engine.VisitKey{}) == nil
		http.Error(w, advice.Message(), announce(w.Header(), advice))
		return
	}
	status := Status(ctx, w.Header(), http.StatusInternalServerError, err)
	http.Error(w, http.StatusText(status), status)
}

// Status returns the status to send in place of a handler's, and sets the headers
// that go with it. The middleware does this for each reply. Call it yourself where a
// framework writes the reply after the middleware has returned. ctx is that of the
// handler's request, and err is the handler's error or nil.
func Status(ctx context.Context, h http.Header, status int, err error) int {
	failed := status >= http.StatusInternalServerError || status == http.StatusTooManyRequests
	// With the header set, Error or a guard further in has decided already.
	if !failed || h.Get(refusalHeader) != "" {
		return status
	}
	if advice, refused := inbound.Explain(ctx, err); refused {
		return announce(h, advice)
	}
	if status == http.StatusInternalServerError && inbound.TimedOut(ctx, err) {
		return http.StatusGatewayTimeout
	}
	return status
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

// writer corrects the status of a failure that followed a refusal or a timeout. It has the
// optional methods of the server's own writer, which handlers and routers look
// for by type assertion.
type writer struct {
	http.ResponseWriter
	ctx context.Context
}

func (w *writer) WriteHeader(status int) {
	// Asking the server's writer for its header makes it copy that, so a success does not.
	if status >= http.StatusTooManyRequests {
		status = Status(w.ctx, w.Header(), status, nil)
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
