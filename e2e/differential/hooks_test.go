package differential

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
)

type (
	callKey  struct{} // names the call that a context was made for
	traceKey struct{} // names the trace event that returned a context
	trapKey  struct{} // holds a func(hook string) error, which each hook runs
)

var (
	errUser   = errors.New("user code failed")
	errReject = errors.New("a hook rejects the connection")
)

// hook records a call of user code, and springs the trap in its context.
func (s *side) hook(ctx context.Context, name string, conn *pgx.Conn, details ...any) error {
	if s.allowControlDial(ctx) {
		return nil
	}
	deadline := "none"
	if at, ok := ctx.Deadline(); ok {
		deadline = map[bool]string{true: "caller's", false: "other"}[at.Equal(farDeadline)]
	}
	line := fmt.Sprintf("hook %s%s call=%v trace=%v deadline=%s %v", name, s.on(conn), ctx.Value(callKey{}), ctx.Value(traceKey{}), deadline, details)
	s.mu.Lock()
	s.hookCalls = append(s.hookCalls, line)
	if name == "AfterConnect" || name == "PrepareConn" || name == "ResetSession" {
		s.preparedFor[fmt.Sprint(conn.PgConn().PID())] = ctx.Value(callKey{})
	}
	s.mu.Unlock()
	if trap, ok := ctx.Value(trapKey{}).(func(string) error); ok {
		return trap(name)
	}
	return nil
}

// lateHook records a call that pgxpool may make on a goroutine of its own.
func (s *side) lateHook(name string, conn *pgx.Conn) {
	line := "hook " + name + s.on(conn)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lateCalls = append(s.lateCalls, line)
}

func (s *side) on(conn *pgx.Conn) string {
	if conn == nil {
		return ""
	}
	return " on " + s.session(fmt.Sprint(conn.PgConn().PID()))
}

func (s *side) beforeConnect(ctx context.Context, _ *pgx.ConnConfig) error {
	return s.hook(ctx, "BeforeConnect", nil)
}

func (s *side) afterConnect(ctx context.Context, c *pgx.Conn) error {
	return s.hook(ctx, "AfterConnect", c)
}

func (s *side) hookPgxpool(c *pgxpool.Config) {
	c.BeforeConnect, c.AfterConnect = s.beforeConnect, s.afterConnect
	c.ShouldPing = func(ctx context.Context, p pgxpool.ShouldPingParams) bool {
		return s.hook(ctx, "ShouldPing", p.Conn) != nil || s.ping
	}
	c.PrepareConn = func(ctx context.Context, c *pgx.Conn) (bool, error) {
		if err := s.hook(ctx, "PrepareConn", c); !errors.Is(err, errReject) {
			return true, err
		}
		return false, nil
	}
	c.AfterRelease = func(c *pgx.Conn) bool {
		defer s.lateHook("AfterRelease", c)
		return !s.rejectReleased.Load()
	}
	c.BeforeClose = func(c *pgx.Conn) { s.lateHook("BeforeClose", c) }
}

func (s *side) stdlibHooks() []stdlib.OptionOpenDB {
	if !s.hooks {
		return nil
	}
	return []stdlib.OptionOpenDB{
		stdlib.OptionBeforeConnect(s.beforeConnect),
		stdlib.OptionAfterConnect(s.afterConnect),
		stdlib.OptionShouldPing(func(ctx context.Context, p stdlib.ShouldPingParams) bool {
			return s.hook(ctx, "ShouldPing", p.Conn) != nil || s.ping
		}),
		stdlib.OptionResetSession(func(ctx context.Context, c *pgx.Conn) error {
			return asBadConn(s.hook(ctx, "ResetSession", c))
		}),
	}
}

func asBadConn(err error) error {
	if errors.Is(err, errReject) {
		return driver.ErrBadConn
	}
	return err
}

type hookedConnector struct {
	driver.Connector
	s *side
}

func (c hookedConnector) Connect(ctx context.Context) (driver.Conn, error) {
	if err := c.s.hook(ctx, "BeforeConnect", nil); err != nil {
		return nil, asBadConn(err)
	}
	return c.Connector.Connect(ctx)
}

// tracer leaves out TracePrepare, which depends on each session's cache.
type tracer struct{ s *side }

func (t tracer) start(ctx context.Context, name string, c *pgx.Conn, details ...any) context.Context {
	_ = t.s.hook(ctx, name+"Start", c, details...) // a tracer cannot fail
	return context.WithValue(ctx, traceKey{}, name)
}

func (t tracer) end(ctx context.Context, name string, c *pgx.Conn, err error) {
	_ = t.s.hook(ctx, name+"End", c, "failed:", err != nil)
}

func (t tracer) TraceQueryStart(ctx context.Context, c *pgx.Conn, d pgx.TraceQueryStartData) context.Context {
	return t.start(ctx, "Query", c, fmt.Sprintf("%.40q", d.SQL), len(d.Args))
}

func (t tracer) TraceQueryEnd(ctx context.Context, c *pgx.Conn, d pgx.TraceQueryEndData) {
	t.end(ctx, "Query", c, d.Err)
}

func (t tracer) TraceBatchStart(ctx context.Context, c *pgx.Conn, _ pgx.TraceBatchStartData) context.Context {
	return t.start(ctx, "Batch", c)
}

func (t tracer) TraceBatchQuery(ctx context.Context, c *pgx.Conn, d pgx.TraceBatchQueryData) {
	t.end(ctx, "BatchQuery", c, d.Err)
}

func (t tracer) TraceBatchEnd(ctx context.Context, c *pgx.Conn, d pgx.TraceBatchEndData) {
	t.end(ctx, "Batch", c, d.Err)
}

func (t tracer) TraceCopyFromStart(ctx context.Context, c *pgx.Conn, _ pgx.TraceCopyFromStartData) context.Context {
	return t.start(ctx, "Copy", c)
}

func (t tracer) TraceCopyFromEnd(ctx context.Context, c *pgx.Conn, d pgx.TraceCopyFromEndData) {
	t.end(ctx, "Copy", c, d.Err)
}

func (t tracer) TraceConnectStart(ctx context.Context, _ pgx.TraceConnectStartData) context.Context {
	return t.start(ctx, "Connect", nil)
}

func (t tracer) TraceConnectEnd(ctx context.Context, d pgx.TraceConnectEndData) {
	t.end(ctx, "Connect", d.Conn, d.Err)
}

func (t tracer) TraceAcquireStart(ctx context.Context, _ *pgxpool.Pool, _ pgxpool.TraceAcquireStartData) context.Context {
	return t.start(ctx, "Acquire", nil)
}

func (t tracer) TraceAcquireEnd(ctx context.Context, _ *pgxpool.Pool, d pgxpool.TraceAcquireEndData) {
	t.end(ctx, "Acquire", d.Conn, d.Err)
}

func (t tracer) TraceRelease(_ *pgxpool.Pool, d pgxpool.TraceReleaseData) {
	t.s.lateHook("Release", d.Conn)
}
