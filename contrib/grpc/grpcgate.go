// Package grpcgate has gRPC server interceptors for a service whose database is
// behind a gate. They label each call, refuse it before its handler runs when
// it has no chance, and turn a handler's failure after a refusal into
// Unavailable with pushback, but only if the call is safe to send again.
//
// Calls to the standard health service pass untouched.
package grpcgate

import (
	"cmp"
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/inbound"
)

// Config configures an [Interceptor]. The zero value is ready to use.
type Config struct {
	// Classify describes a call to a method such as "/shop.Orders/Place". It
	// must not take the class from anything that the client is free to choose. A
	// client can lower its own class, and only lower it, with the metadata key
	// poolgate-class.
	Classify func(ctx context.Context, method string) Work
	// Timeout is the deadline budget of a unary call that arrives without a
	// deadline, and whose Work has no timeout. Zero means none.
	Timeout time.Duration
	// MaxInFlight bounds the handlers that run at once in each class. Retries
	// and hedges may fill only three quarters of a bound. A class with no entry
	// is bounded only by the gate's queue.
	MaxInFlight map[poolgate.Class]int
}

// Work describes a call. A class, operation or tenant that is left empty keeps
// the one in the call's context.
type Work struct {
	Class poolgate.Class
	// Operation names the call in stats and limits. Empty means its method.
	Operation string
	Tenant    string
	// Timeout limits the call, unary or streaming, unless the client's deadline
	// is sooner. A negative one sets [Config.Timeout] aside.
	Timeout time.Duration
	// Idempotent says that a repeat is harmless: the method only reads, or it
	// uses the idempotent package.
	Idempotent bool
	// Degrades says that the handler has an answer when the gate refuses, such
	// as a cached one. It then runs even while its class is shedding.
	Degrades bool
}

// Counts describes the calls of one class: InFlight, the totals of Originals,
// Retries and Hedges, and those of RefusedEarly (the handler never ran) and
// RefusedInside (it failed after a refusal).
type Counts = inbound.Counts

// Interceptor guards the methods of a server. Unary and streaming calls share
// its bounds and counts. It is safe for concurrent use, and starts no goroutine.
type Interceptor struct {
	door     *inbound.Door
	classify func(context.Context, string) Work
	timeout  time.Duration
}

// New returns an interceptor for handlers that use gate.
func New(gate *poolgate.Gate, cfg Config) (*Interceptor, error) {
	door, err := inbound.New("grpcgate", gate, cfg.Timeout, cfg.MaxInFlight)
	if err != nil {
		return nil, err
	}
	return &Interceptor{door: door, classify: cfg.Classify, timeout: cfg.Timeout}, nil
}

// Unary is a [grpc.UnaryServerInterceptor].
func (i *Interceptor) Unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
	timeout := i.timeout
	if _, has := ctx.Deadline(); has {
		timeout = 0
	}
	err = i.serve(ctx, info.FullMethod, timeout, func(ctx context.Context) (err error) {
		reply, err = handler(ctx, req)
		return err
	})
	return reply, err
}

// Stream is a [grpc.StreamServerInterceptor].
func (i *Interceptor) Stream(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	return i.serve(stream.Context(), info.FullMethod, 0, func(ctx context.Context) error {
		return handler(srv, &labelledStream{stream, ctx})
	})
}

type labelledStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s *labelledStream) Context() context.Context { return s.ctx }

func (i *Interceptor) serve(ctx context.Context, method string, timeout time.Duration, handle func(context.Context) error) error {
	if strings.HasPrefix(method, "/grpc.health.v1.Health/") {
		return handle(ctx)
	}
	var w Work
	if i.classify != nil {
		w = i.classify(ctx, method)
	}
	var call inbound.Call
	inner, err := i.door.Enter(ctx, &call, inbound.Work{
		Class: w.Class, Operation: w.Operation, Route: method, Tenant: w.Tenant,
		Timeout: cmp.Or(w.Timeout, timeout), Idempotent: w.Idempotent, Degrades: w.Degrades,
	}, func(name string) []string { return metadata.ValueFromIncomingContext(ctx, name) })
	defer call.End()
	if err == nil {
		err = handle(inner)
	}
	if err != nil {
		return explain(inner, err)
	}
	return nil
}

// Stats returns the counts of each class that has had a call.
func (i *Interceptor) Stats() map[poolgate.Class]Counts { return i.door.Stats() }

// MarkStarted says that the call of ctx is about to have an effect that the
// gate cannot see, such as a call to a payment provider. From then on it counts
// as half done: it is not shed, and a refusal does not invite a repeat.
func MarkStarted(ctx context.Context) { inbound.MarkStarted(ctx) }
