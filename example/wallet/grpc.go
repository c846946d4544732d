package wallet

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	grpcgate "github.com/poolgate/poolgate/contrib/grpc"
)

// BalanceMethod takes an account's id and returns its balance, each as a
// google.protobuf.Int64Value, so that the example needs no generated code.
const BalanceMethod = "/wallet.Wallet/Balance"

func (s *Service) grpcServer() (*grpc.Server, error) {
	guard, err := grpcgate.New(s.Gate, grpcgate.Config{
		Timeout:  time.Second,
		Classify: func(context.Context, string) grpcgate.Work { return grpcgate.Work{Idempotent: true, Degrades: true} },
	})
	if err != nil {
		return nil, err
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(guard.Unary), grpc.StreamInterceptor(guard.Stream))
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: "wallet.Wallet",
		Methods:     []grpc.MethodDesc{{MethodName: "Balance", Handler: s.handleBalance}},
	}, nil)
	return server, nil
}

func (s *Service) handleBalance(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
	var id wrapperspb.Int64Value
	if err := decode(&id); err != nil {
		return nil, err
	}
	return intercept(ctx, &id, &grpc.UnaryServerInfo{FullMethod: BalanceMethod}, func(ctx context.Context, _ any) (any, error) {
		a, err := s.account(ctx, id.GetValue())
		if errors.Is(err, errNoAccount) {
			err = status.Error(codes.NotFound, err.Error())
		}
		return wrapperspb.Int64(a.Balance), err
	})
}
