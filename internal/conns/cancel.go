package conns

import (
	"context"
	"encoding/binary"
	"io"
	"net"
)

// cancelRequestCode opens PostgreSQL's CancelRequest message.
const cancelRequestCode = 1234<<16 | 5678

// SetCancelKey lets the pool cancel a statement itself. Call it during the dial.
func (c *Conn) SetCancelKey(key []byte) { c.cancelKey = key }

// cancel asks PostgreSQL to stop the statement of a cut connection, and waits
// until it has taken the request. A driver's own request cannot be relied on:
// lib/pq sends none if the call returns before its watcher has run. The server
// takes the request without TLS, and it opens no session.
func (c *Conn) cancel(ctx context.Context) {
	if len(c.cancelKey) == 0 {
		return
	}
	server := innermost(c.socket).RemoteAddr()
	socket, err := new(net.Dialer).DialContext(ctx, server.Network(), server.String())
	if err != nil {
		return // the connection is written off when ctx ends
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	var message []byte
	for _, word := range []uint32{uint32(12 + len(c.cancelKey)), cancelRequestCode, uint32(c.backend.ID)} {
		message = binary.BigEndian.AppendUint32(message, word)
	}
	if _, err := socket.Write(append(message, c.cancelKey...)); err == nil {
		_, _ = io.Copy(io.Discard, socket)
	}
}
