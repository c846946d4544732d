package grpcgate

import (
	"context"
	"strconv"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/poolgate/poolgate/inbound"
)

// explain returns the status of a call that failed with err.
func explain(ctx context.Context, err error) error {
	own, chosen := status.FromError(err)
	switch own.Code() {
	case codes.Unknown, codes.Internal, codes.Unavailable, codes.ResourceExhausted, codes.DeadlineExceeded, codes.Aborted:
	default:
		return err // the handler blames the call, not the server
	}
	advice, refused := inbound.Explain(ctx, err)
	if !refused {
		if !chosen && inbound.TimedOut(ctx, err) {
			return status.Error(codes.DeadlineExceeded, err.Error())
		}
		return err
	}
	// A status that the handler chose keeps its message and details, except
	// for advice on retrying.
	p := own.Proto()
	if !chosen {
		p.Message = advice.Message()
	}
	details := p.Details
	p.Details = nil
	for _, d := range details {
		if !d.MessageIs(&errdetails.RetryInfo{}) {
			p.Details = append(p.Details, d)
		}
	}

	// A negative pushback stops a client's retries and hedges, whatever codes
	// its policy lists.
	p.Code = int32(codes.Internal)
	st, pushback := status.FromProto(p), "-1"
	if advice.Repeatable {
		p.Code, pushback = int32(codes.Unavailable), strconv.FormatInt(advice.RetryAfter.Milliseconds(), 10)
		if st, err = status.FromProto(p).WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(advice.RetryAfter)}); err != nil {
			return err
		}
	}
	// This fails only for a call that has ended, or that no server is running.
	_ = grpc.SetTrailer(ctx, metadata.Pairs("grpc-retry-pushback-ms", pushback, "poolgate-refusal", string(advice.Reason)))
	return st.Err()
}
