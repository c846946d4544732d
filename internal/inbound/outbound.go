package inbound

import (
	"context"
	"net/http/httptrace"
)

// outboundKey is what net/http looks up in the context of each request that it
// sends. That lookup is how a call learns that its handler has called another
// service, such as a payment provider. The key is unexported, so it is overheard.
var outboundKey = func() any {
	var l listener
	httptrace.ContextClientTrace(&l)
	return l.key
}()

type listener struct {
	context.Context
	key any
}

func (l *listener) Value(key any) any {
	l.key = key
	return nil
}
