package pgxgate

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"math"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/poolgate/poolgate/internal/conns"
	"github.com/poolgate/poolgate/internal/dsn"
)

// recipe is the user's description of a pool, from either of pgx's constructors.
//
// The pgxpool built from it only stores connections. Its size cannot change,
// so it has none; and its timers are off, because the gate has to know of
// every connection that comes or goes.
type recipe struct {
	user           *pgxpool.Config
	connectTimeout time.Duration
	build          func(context.Context, *engine) (*pgxpool.Pool, error)
	// control connects with the user's hooks, to the DSN if there is one.
	control func(dsn string) (driver.Connector, error)
}

// The control connection prepares nothing, so that it works behind any pooler.
const controlMode = pgx.QueryExecModeExec

const never = time.Duration(math.MaxInt64)

func parseConfig(text string) (*pgxpool.Config, error) {
	parsed, err := dsn.Postgres(text)
	if err != nil {
		return nil, err
	}
	return dsn.Parse(parsed, pgxpool.ParseConfig)
}

func fromConfig(config *pgxpool.Config) (recipe, error) {
	switch {
	case config == nil || config.ConnConfig == nil || config.New2Options == nil && config.ConnConfig.DialFunc == nil:
		return recipe{}, errors.New("poolgate: the pgx config must come from pgxpool.ParseConfig")
	case config.New2Options != nil:
		return recipe{}, errors.New("poolgate: the pgx config is that of a pgxpool.New2 pool; pass its ConnString and New2Options to pgxgate.New2")
	}
	user := config.Copy()
	hosts := map[string]bool{user.ConnConfig.Host: true}
	for _, fallback := range user.ConnConfig.Fallbacks {
		hosts[fallback.Host] = true
	}
	return recipe{
		user:           user,
		connectTimeout: max(user.ConnConfig.ConnectTimeout*time.Duration(len(hosts)), conns.DefaultConnectTimeout),
		build:          func(ctx context.Context, e *engine) (*pgxpool.Pool, error) { return buildFromConfig(ctx, user, e) },
		control:        func(text string) (driver.Connector, error) { return controlFromConfig(user, text) },
	}, nil
}

func buildFromConfig(ctx context.Context, user *pgxpool.Config, e *engine) (*pgxpool.Pool, error) {
	config := user.Copy()
	config.MaxConns, config.MinConns, config.MinIdleConns = math.MaxInt32, 0, 0
	config.MaxConnLifetime, config.MaxConnIdleTime, config.HealthCheckPeriod = 0, never, never
	config.ConnConfig.Tracer = e
	config.AfterConnect, config.PrepareConn, config.ShouldPing = e.afterConnect, e.prepareConn, e.shouldPing
	config.AfterRelease, config.BeforeClose = e.afterReleaseHook(), e.beforeClose
	config.BeforeConnect = func(ctx context.Context, cc *pgx.ConnConfig) error {
		l, err := e.beginDial(ctx)
		if err != nil {
			return err
		}
		if user.BeforeConnect != nil {
			if err := user.BeforeConnect(l.dialCtx, cc); err != nil {
				return l.endDial(err)
			}
		}
		if _, ours := cc.Tracer.(*engine); !ours {
			l.tracers = tracersOf(cc.Tracer)
		}
		cc.Tracer = &dialTracer{e, l}
		l.buildHandler = cc.BuildContextWatcherHandler
		// Wrapping in AfterNetConnect would hide TLS from SCRAM, and so turn off channel binding.
		dial := cc.DialFunc
		cc.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dial(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return wrapSocket(ctx, conn), nil
		}
		return nil
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	// The pool has taken what it needs. What is left is what its Config method
	// shows, from which libraries such as River build pools of their own.
	*config = *user.Copy()
	config.MaxConns = int32(e.conns.Gate().Config().MaxConns)
	return pool, err
}

func controlFromConfig(user *pgxpool.Config, text string) (driver.Connector, error) {
	base := user.ConnConfig
	if text != "" {
		own, err := parseConfig(text)
		if err != nil {
			return nil, err
		}
		base = own.ConnConfig
		base.DialFunc, base.LookupFunc = user.ConnConfig.DialFunc, user.ConnConfig.LookupFunc
	}
	opts := []stdlib.OptionOpenDB{stdlib.OptionBeforeConnect(func(ctx context.Context, cc *pgx.ConnConfig) error {
		*cc = *cc.Copy() // stdlib's copy shares its maps
		cc.DefaultQueryExecMode = controlMode
		if user.BeforeConnect == nil {
			return nil
		}
		return user.BeforeConnect(ctx, cc)
	})}
	if user.AfterConnect != nil {
		opts = append(opts, stdlib.OptionAfterConnect(user.AfterConnect))
	}
	return stdlib.GetConnector(*base, opts...), nil
}

func fromOptions(ctx context.Context, text string, opts pgxpool.Options) (recipe, error) {
	parsed, err := dsn.Postgres(text)
	if err != nil {
		return recipe{}, err
	}
	opts = opts.Copy()
	// Only a pool can say what the string and the options add up to. This one never connects.
	trial := opts
	trial.Connection.Tracer, trial.Connection.ConnectionTracer = noConnect{}, nil
	pool, err := pgxpool.New2(ctx, parsed.Text(), trial)
	if err != nil {
		return recipe{}, fmt.Errorf("poolgate: DSN or options: %w", err)
	}
	user := pool.Config()
	pool.Close()
	user.ConnConfig.Tracer = opts.Connection.Tracer
	user.ConnConfig.BuildContextWatcherHandler = opts.Connection.BuildContextWatcherHandler

	r := recipe{user: user}
	if opts.ConnectTimeout != nil {
		r.connectTimeout = *opts.ConnectTimeout
	}
	r.build = func(ctx context.Context, e *engine) (*pgxpool.Pool, error) {
		return pgxpool.New2(ctx, parsed.Text(), gatedOptions(opts, e))
	}
	r.control = func(text string) (driver.Connector, error) {
		if text == "" {
			return controlFromOptions(user.ConnConfig.Connect2String, opts), nil
		}
		own, err := dsn.Postgres(text)
		return controlFromOptions(own.Text(), opts), err
	}
	return r, nil
}

func gatedOptions(opts pgxpool.Options, e *engine) pgxpool.Options {
	opts.MaxConns, opts.MinConns, opts.MinIdleConns = math.MaxInt32, new(int32), new(int32)
	opts.MaxConnLifetime, opts.MaxConnIdleTime, opts.HealthCheckPeriod = new(time.Duration), new(never), never
	opts.ConnectTimeout = new(time.Duration)
	opts.AfterConnect, opts.PrepareConn, opts.ShouldPing = e.afterConnect, e.prepareConn, e.shouldPing
	opts.AfterRelease, opts.BeforeClose = e.afterReleaseHook(), e.beforeClose
	opts.Connection.Tracer = &dialTracer{engine: e}
	afterNetConnect := opts.Connection.AfterNetConnect
	opts.Connection.AfterNetConnect = func(ctx context.Context, info pgconn.ConnectionInfo, conn net.Conn) (_ net.Conn, err error) {
		if afterNetConnect != nil {
			if conn, err = afterNetConnect(ctx, info, conn); err != nil || conn == nil {
				return conn, err
			}
		}
		return wrapSocket(ctx, conn), nil
	}
	return opts
}

func controlFromOptions(text string, opts pgxpool.Options) driver.Connector {
	connection := opts.Connection
	connection.DefaultQueryExecMode = new(controlMode)
	connection.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		for _, hook := range []func(context.Context, *pgx.Conn) error{opts.Connection.AfterConnect, opts.AfterConnect} {
			if hook != nil {
				if err := hook(ctx, conn); err != nil {
					return err
				}
			}
		}
		return nil
	}
	return stdlib.GetConnector2(text, stdlib.Options2{Connection: connection})
}

// noConnect ends every dial before it begins.
type noConnect struct{ pgx.QueryTracer }

func (noConnect) TraceConnectStart(ctx context.Context, _ pgx.TraceConnectStartData) context.Context {
	return &failed{ctx, conns.ErrClosed}
}

func (noConnect) TraceConnectEnd(context.Context, pgx.TraceConnectEndData) {}

func (r recipe) limits() conns.Limits {
	limits := conns.Limits{
		Min: int(r.user.MinConns), MinIdle: int(r.user.MinIdleConns),
		Lifetime: -1, IdleTime: r.user.MaxConnIdleTime,
		ConnectTimeout: r.connectTimeout, PingTimeout: r.user.PingTimeout,
	}
	if r.user.MaxConnLifetime > 0 {
		limits.Spread = max(0, r.user.MaxConnLifetimeJitter)
		limits.Lifetime = r.user.MaxConnLifetime + limits.Spread
	}
	return limits
}
