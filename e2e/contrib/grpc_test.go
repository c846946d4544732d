package contrib_test

import (
	"context"
	"net"
	"strconv"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/poolgate/poolgate"
	grpcgate "github.com/poolgate/poolgate/contrib/grpc"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/internal/testkit/versus"
)

// BenchmarkLoopback makes empty calls to one server, past the interceptor and
// through it. They have no deadline, so the interceptor gives them one.
func BenchmarkLoopback(b *testing.B) {
	gate := Got(poolgate.New(poolgate.Config{MaxConns: 4}))
	defer gate.Close()
	guard := Got(grpcgate.New(gate, grpcgate.Config{
		Timeout: time.Second, MaxInFlight: map[poolgate.Class]int{poolgate.Critical: 1000},
		Classify: func(context.Context, string) grpcgate.Work { return grpcgate.Work{Class: poolgate.Critical} },
	}))
	waits := func(ctx context.Context, req any) (any, error) { ctx.Done(); return req, nil } // as a query does
	method := func(name string, intercept grpc.UnaryServerInterceptor) grpc.MethodDesc {
		info := &grpc.UnaryServerInfo{FullMethod: "/bench/" + name}
		return grpc.MethodDesc{MethodName: name, Handler: func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			req := new(testpb.Empty)
			if err := decode(req); err != nil {
				return nil, err
			}
			if intercept == nil {
				return waits(ctx, req)
			}
			return intercept(ctx, req, info, waits)
		}}
	}
	server := grpc.NewServer()
	defer server.Stop()
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "bench", Methods: []grpc.MethodDesc{method("plain", nil), method("gated", guard.Unary)}}, nil)
	listener := Got(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }()
	conn := Got(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer conn.Close()
	call := func(name string) versus.Call {
		return func(context.Context, int) error {
			return conn.Invoke(b.Context(), name, new(testpb.Empty), new(testpb.Empty))
		}
	}
	for _, callers := range []int{1, 80} {
		b.Run("callers="+strconv.Itoa(callers), func(b *testing.B) { versus.Run(b, callers, call("/bench/plain"), call("/bench/gated")) })
	}
}
