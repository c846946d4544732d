package otelgate

import (
	"context"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/poolgate/poolgate"
)

// TraceWait is a value for [poolgate.Config.OnWait]. It adds a span named
// "poolgate.wait" to the trace of each call that queued or was refused. A call
// that is in no sampled trace, or did not wait, costs nothing.
func TraceWait(ctx context.Context, w poolgate.Wait) {
	parent := trace.SpanFromContext(ctx)
	if !parent.IsRecording() {
		return
	}
	end := time.Now()
	_, span := parent.TracerProvider().Tracer(scopeName).Start(ctx, "poolgate.wait", trace.WithTimestamp(end.Add(-w.Waited)), trace.WithAttributes(
		attribute.String("poolgate.class", string(w.Class)),
		attribute.String("poolgate.operation", strings.ToValidUTF8(w.Operation, "\uFFFD")),
	))
	if b := w.Bound; b.Kind != "" {
		span.SetAttributes(attribute.String("poolgate.bound", string(b.Kind)), attribute.Int("poolgate.bound.limit", b.Limit))
	}
	if r := w.Refusal; r != nil {
		span.SetAttributes(
			attribute.String("error.type", string(r.Reason)),
			attribute.Int("poolgate.running", r.Running), attribute.Int("poolgate.limit", r.Limit), attribute.Int("poolgate.waiting", r.Waiting),
		)
		span.SetStatus(codes.Error, "refused: "+string(r.Reason))
	}
	span.End(trace.WithTimestamp(end))
}
