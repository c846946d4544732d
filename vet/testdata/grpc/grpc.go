// Package grpc stands in for gRPC, of which the analyzer knows only this name.
package grpc

type CallOption interface{}
