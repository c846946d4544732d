// Package grpcgate has gRPC server interceptors for a service whose database is
// behind a gate. They label each call, refuse it before its handler runs when
// it has no chance, and turn a handler's failure after a refusal into
// Unavailable with pushback, but only if the call is declared safe to send again.
//
// Handlers need not pass their context to the database. A call that a handler's
// own goroutine makes counts as its RPC's all the same, and is neither cancelled
// nor refused because the client has left.
//
// Calls to the standard health service pass untouched.
package grpcgate

import (
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/inbound"
)

// Config configures an [Interceptor]. The zero value is ready to use.
type Config struct {
	// Classify describes a call to a method such as "/shop.Orders/Place". It
	// must not take the class from anything that the client is free to choose. A
	// client can lower its own class, and only lower it, with the metadata key
	// poolgate-class.
	Classify func(ctx context.Context, method string) Work
	// Timeout gives a deadline to a unary call that arrives without
	// one, and whose Work has no timeout. Zero means none.
	Timeout time.Duration
	// MaxInFlight is as in [inbound.Config].
	MaxInFlight map[poolgate.Class]int
}

// Work describes a call. Its Operation is by default the method, and no method
// is Idempotent unless it says so. Its Timeout limits streams too.
type Work = inbound.Work

// ClassStats describes the calls of one class.
type ClassStats = inbound.ClassStats

// Interceptor guards the methods of a server. Unary and streaming calls share
// its bounds and counts. It is safe for concurrent use, and starts no goroutine.
type Interceptor struct {
	guard    *inbound.Guard
	classify func(context.Context, string) Work
}

// New returns an interceptor for handlers that use gate.
func New(gate *poolgate.Gate, cfg Config) (*Interceptor, error) {
	guard, err := inbound.New(gate, inbound.Config{Adapter: "grpcgate", Timeout: cfg.Timeout, MaxInFlight: cfg.MaxInFlight})
	if err != nil {
		return nil, err
	}
	return &Interceptor{guard: guard, classify: cfg.Classify}, nil
}

// Unary is a [grpc.UnaryServerInterceptor].
func (i *Interceptor) Unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
	_, hasDeadline := ctx.Deadline()
	err = i.serve(ctx, info.FullMethod, !hasDeadline, func(ctx context.Context) (err error) {
		reply, err = handler(ctx, req)
		return err
	})
	return reply, err
}

// Stream is a [grpc.StreamServerInterceptor].
func (i *Interceptor) Stream(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	return i.serve(stream.Context(), info.FullMethod, false, func(ctx context.Context) error {
		return handler(srv, &labelledStream{stream, ctx})
	})
}

type labelledStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s *labelledStream) Context() context.Context { return s.ctx }

// serve applies Config.Timeout only if timed is set.
func (i *Interceptor) serve(ctx context.Context, method string, timed bool, handle func(context.Context) error) error {
	if strings.HasPrefix(method, "/grpc.health.v1.Health/") {
		return handle(ctx)
	}
	var w Work
	if i.classify != nil {
		w = i.classify(ctx, method)
	}
	if !timed && w.Timeout == 0 {
		w.Timeout = -1
	}
	call, end, err := i.guard.Enter(ctx, w, inbound.Request{
		Route:  method,
		Header: func(name string) []string { return metadata.ValueFromIncomingContext(ctx, name) },
	})
	defer end()
	if err == nil {
		err = handle(call)
	}
	if err != nil {
		return explain(call, err)
	}
	return nil
}

// Stats returns the counts of each class that has had a call.
func (i *Interceptor) Stats() map[poolgate.Class]ClassStats { return i.guard.Stats() }

// MarkRepeatable is [inbound.MarkRepeatable].
func MarkRepeatable(ctx context.Context) { inbound.MarkRepeatable(ctx) }

// MarkStarted is [inbound.MarkStarted].
func MarkStarted(ctx context.Context) { inbound.MarkStarted(ctx) }
