package grpcgate_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/poolgate/poolgate"
	grpcgate "github.com/poolgate/poolgate/contrib/grpc"
)

// The client retries eagerly, on the code of a half-done call too.
const retryPolicy = `{"methodConfig": [{"name": [{"service": "grpc.testing.TestService"}], "retryPolicy": {
	"maxAttempts": 2, "initialBackoff": "0.001s", "maxBackoff": "0.001s", "backoffMultiplier": 1,
	"retryableStatusCodes": ["UNAVAILABLE", "INTERNAL"]}}]}`

type rig struct {
	testpb.UnimplementedTestServiceServer
	gate   *poolgate.Gate
	guard  *grpcgate.Interceptor
	conn   *grpc.ClientConn
	handle func(context.Context, *rig) error
	runs   atomic.Int32
}

func (r *rig) EmptyCall(ctx context.Context, _ *testpb.Empty) (*testpb.Empty, error) {
	r.runs.Add(1)
	return &testpb.Empty{}, r.handle(ctx, r)
}

func (r *rig) StreamingOutputCall(_ *testpb.StreamingOutputCallRequest, s testpb.TestService_StreamingOutputCallServer) error {
	r.runs.Add(1)
	if err := r.handle(s.Context(), r); err != nil {
		return err
	}
	return s.Send(&testpb.StreamingOutputCallResponse{})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func serve(t *testing.T, cfg grpcgate.Config, handle func(context.Context, *rig) error) *rig {
	r := &rig{handle: handle, gate: must(poolgate.New(poolgate.Config{
		MaxConns: 4,
		Classes:  map[poolgate.Class]poolgate.ClassConfig{"stuck": {Paused: true, MaxWait: time.Millisecond}},
	}))}
	t.Cleanup(r.gate.Close)
	r.guard = must(grpcgate.New(r.gate, cfg))
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(r.guard.Unary), grpc.ChainStreamInterceptor(r.guard.Stream))
	testpb.RegisterTestServiceServer(server, r)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	r.conn = must(grpc.NewClient(listener.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultServiceConfig(retryPolicy)))
	t.Cleanup(func() { r.conn.Close() })
	return r
}

func (r *rig) query(ctx context.Context) error {
	lease, err := r.gate.Acquire(ctx)
	if err == nil {
		lease.Release()
	}
	return err
}

func (r *rig) refused(ctx context.Context) error { return r.query(poolgate.WithClass(ctx, "stuck")) }

func (r *rig) call(ctx context.Context, streaming bool) error {
	client := testpb.NewTestServiceClient(r.conn)
	if !streaming {
		_, err := client.EmptyCall(ctx, &testpb.Empty{})
		return err
	}
	stream, err := client.StreamingOutputCall(ctx, &testpb.StreamingOutputCallRequest{})
	if err == nil {
		_, err = stream.Recv()
	}
	return err
}

func TestClientsRepeatOnlyCallsThatAreSafeToRepeat(t *testing.T) {
	t.Parallel()
	halfDone := func(ctx context.Context, r *rig) error { return errors.Join(r.query(ctx), r.refused(ctx)) }
	for name, tc := range map[string]struct {
		handle     func(context.Context, *rig) error
		idempotent bool
		want       codes.Code
	}{
		"refused, with no effect seen": {handle: func(ctx context.Context, r *rig) error { return r.refused(ctx) }, want: codes.Internal},
		"said to be repeatable, and flattened": {handle: func(ctx context.Context, r *rig) error {
			grpcgate.MarkRepeatable(ctx)
			_ = r.refused(ctx)
			return status.Error(codes.Internal, "oops")
		}, want: codes.Unavailable},
		"half done":             {handle: halfDone, want: codes.Internal},
		"half done, idempotent": {handle: halfDone, idempotent: true, want: codes.Unavailable},
		"half done, and the handler invites a retry": {handle: func(ctx context.Context, r *rig) error {
			_ = halfDone(ctx, r)
			return must(status.New(codes.Unavailable, "busy").WithDetails(&errdetails.RetryInfo{})).Err()
		}, want: codes.Internal},
		"marked as started": {handle: func(ctx context.Context, r *rig) error {
			grpcgate.MarkRepeatable(ctx)
			grpcgate.MarkStarted(ctx)
			return r.refused(ctx)
		}, want: codes.Internal},
		"the caller's fault": {handle: func(ctx context.Context, r *rig) error {
			_ = r.refused(ctx)
			return status.Error(codes.NotFound, "no such order")
		}, want: codes.NotFound},
		"recovered": {handle: func(ctx context.Context, r *rig) error { _ = r.refused(ctx); return nil }},
	} {
		for kind, streaming := range map[string]bool{"unary": false, "stream": true} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				t.Parallel()
				r := serve(t, grpcgate.Config{Classify: func(context.Context, string) grpcgate.Work {
					return grpcgate.Work{Idempotent: tc.idempotent}
				}}, tc.handle)
				start := time.Now()
				st := status.Convert(r.call(t.Context(), streaming))
				if st.Code() != tc.want || strings.Contains(st.Message(), ".go:") {
					t.Fatalf("got %v, want %v and no call site", st, tc.want)
				}
				counts := r.guard.Stats()[poolgate.Default]
				if tc.want != codes.Unavailable {
					if r.runs.Load() != 1 || len(st.Details()) > 0 {
						t.Errorf("the handler ran %d times, with the details %v; want once and none", r.runs.Load(), st.Details())
					}
					return
				}
				if counts.Originals != 1 || counts.Retries != 1 || counts.RefusedInside != 2 {
					t.Errorf("got %+v, want an original and a retry, both refused", counts)
				}
				// A pause is a lasting reason, whose pushback is a second or more.
				if took := time.Since(start); took < time.Second {
					t.Errorf("two attempts took %v: the client did not get the pushback", took)
				}
			})
		}
	}
}

func TestRefusalCarriesRetryInfoAndSparesTheHealthService(t *testing.T) {
	t.Parallel()
	r := serve(t, grpcgate.Config{}, func(context.Context, *rig) error { return nil })
	if err := r.gate.Update(func(c *poolgate.Config) { c.Draining = true }); err != nil {
		t.Fatal(err)
	}
	plain := must(grpc.NewClient(r.conn.Target(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer plain.Close()
	var trailer metadata.MD
	_, err := testpb.NewTestServiceClient(plain).EmptyCall(t.Context(), &testpb.Empty{}, grpc.Trailer(&trailer))
	st := status.Convert(err)
	if st.Code() != codes.Unavailable || len(st.Details()) != 1 || r.runs.Load() != 0 {
		t.Fatalf("got %v with %v after %d runs; want Unavailable with one detail, and no run", st, st.Details(), r.runs.Load())
	}
	if info, _ := st.Details()[0].(*errdetails.RetryInfo); info.GetRetryDelay().AsDuration() < time.Second {
		t.Errorf("the detail is %v, want a delay of a second or more", st.Details()[0])
	}
	if got := strings.Join(trailer.Get("poolgate-refusal"), ","); got != "draining" {
		t.Errorf("the reason is %q, want draining", got)
	}
	if _, err := grpc_health_v1.NewHealthClient(plain).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{}); err != nil {
		t.Errorf("the health service: %v", err)
	}
}

func TestCallsAreLabelledAndAClientCanOnlyLowerItsClass(t *testing.T) {
	t.Parallel()
	seen := make(chan poolgate.Holder, 1)
	r := serve(t, grpcgate.Config{
		Classify: func(context.Context, string) grpcgate.Work { return grpcgate.Work{Tenant: "acme"} },
	}, func(ctx context.Context, r *rig) error {
		defer must(r.gate.Acquire(ctx)).Release()
		seen <- r.gate.Holders()[0]
		return nil
	})
	for asked, want := range map[string]poolgate.Class{"admin": poolgate.Default, "batch": poolgate.Batch} {
		if err := r.call(metadata.AppendToOutgoingContext(t.Context(), "poolgate-class", asked), false); err != nil {
			t.Fatal(err)
		}
		if h := <-seen; h.Class != want || h.Tenant != "acme" || h.Operation != testpb.TestService_EmptyCall_FullMethodName {
			t.Errorf("asking for %s gave %#v", asked, h)
		}
	}
}

func TestDefaultDeadlineIsForUnaryCallsWithoutOne(t *testing.T) {
	t.Parallel()
	left := make(chan time.Duration, 1)
	r := serve(t, grpcgate.Config{Timeout: 10 * time.Minute}, func(ctx context.Context, _ *rig) error {
		deadline, _ := ctx.Deadline()
		left <- max(0, time.Until(deadline)).Round(10 * time.Minute)
		return nil
	})
	patient, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	for _, tc := range []struct {
		ctx       context.Context
		streaming bool
		want      time.Duration
	}{{t.Context(), false, 10 * time.Minute}, {patient, false, time.Hour}, {t.Context(), true, 0}} {
		if err := r.call(tc.ctx, tc.streaming); err != nil {
			t.Fatal(err)
		}
		if got := <-left; got != tc.want {
			t.Errorf("the handler had %v, want %v", got, tc.want)
		}
	}
}

func TestHandlerThatPassesNoContextIsRefusedBeforeItRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := must(poolgate.New(poolgate.Config{MaxConns: 4}))
		defer gate.Close()
		guard := must(grpcgate.New(gate, grpcgate.Config{}))
		var all sync.WaitGroup
		var onTime, refused atomic.Int32
		for range 500 { // in five seconds, in which the pool serves 200
			time.Sleep(10 * time.Millisecond)
			all.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				_, err := guard.Unary(ctx, nil, &grpc.UnaryServerInfo{FullMethod: "/shop.Orders/List"}, func(context.Context, any) (any, error) {
					defer must(gate.Acquire(context.Background())).Release()
					time.Sleep(100 * time.Millisecond)
					return nil, nil
				})
				if status.Code(err) == codes.Unavailable {
					refused.Add(1)
				} else if err == nil && ctx.Err() == nil {
					onTime.Add(1)
				}
			})
		}
		all.Wait()
		if onTime.Load() < 180 || refused.Load() < 200 {
			t.Errorf("%d were on time, and %d were refused", onTime.Load(), refused.Load())
		}
	})
}

func TestDriversErrorAfterTheTimeoutIsDeadlineExceeded(t *testing.T) {
	r := serve(t, grpcgate.Config{Timeout: time.Millisecond}, func(ctx context.Context, _ *rig) error {
		<-ctx.Done()
		return errors.New("pq: canceling statement due to user request")
	})
	if err := r.call(t.Context(), false); status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("got %v", err)
	}
}
