package etcd

import (
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

// DialOptions returns options for clientv3.Config that reconnect within about
// half a second of etcd's return. By default gRPC backs off for up to two
// minutes, which an instance would spend at its floor.
func DialOptions() []grpc.DialOption {
	return []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 400 * time.Millisecond},
		MinConnectTimeout: 5 * time.Second,
	})}
}
