package pgxgate

import (
	"context"
	"database/sql/driver"
	"errors"
	"math"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/dsn"
	"github.com/poolgate/poolgate/internal/pool/peek"
)

// recipe is the user's description of a pool, from either of pgx's constructors.
//
// The pgxpool built from it only stores connections. Its size cannot change,
// so it has none; and its timers are off, because the gate has to know of
// every connection that comes or goes.
type recipe struct {
	user           *pgxpool.Config
	connectTimeout time.Duration
	build          func(context.Context, *bridge) (*pgxpool.Pool, error)
	// control connects with the user's hooks, to the DSN if there is one.
	control func(dsn string) (driver.Connector, error)
}

// The control connection prepares nothing, so that it works behind any pooler.
const controlMode = pgx.QueryExecModeExec

// The default of pgxpool.Options.ConnectTimeout.
const new2ConnectTimeout = 2 * time.Minute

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
	case config == nil:
		return recipe{}, errors.New("poolgate: the pgx config is nil; get one from pgxpool.ParseConfig")
	case config.New2Options != nil:
		return recipe{}, errors.New("poolgate: the pgx config is that of a pgxpool.New2 pool; pass its ConnString and New2Options to pgxgate.New2")
	case config.ConnConfig == nil, config.HealthCheckPeriod <= 0, config.MaxConns < 1:
		// We replace these fields, so pgx would not see what is wrong with them.
		_, err := pgxpool.NewWithConfig(context.Background(), config)
		return recipe{}, err
	}
	user := config.Copy()
	return recipe{
		user:    user,
		build:   func(ctx context.Context, b *bridge) (*pgxpool.Pool, error) { return buildFromConfig(ctx, user, b) },
		control: func(text string) (driver.Connector, error) { return controlFromConfig(user, text) },
	}, nil
}

func buildFromConfig(ctx context.Context, user *pgxpool.Config, b *bridge) (*pgxpool.Pool, error) {
	config := user.Copy()
	config.MaxConns, config.MinConns, config.MinIdleConns = math.MaxInt32, 0, 0
	config.MaxConnLifetime, config.MaxConnIdleTime, config.HealthCheckPeriod = 0, never, never
	config.ConnConfig.Tracer = &tracer{bridge: b}
	config.AfterConnect, config.PrepareConn, config.ShouldPing = b.afterConnect, b.prepareConn, b.shouldPing
	config.AfterRelease, config.BeforeClose = b.afterReleaseHook(), b.beforeClose
	config.BeforeConnect = func(ctx context.Context, cc *pgx.ConnConfig) error {
		l, err := b.beginDial(ctx)
		if err != nil {
			return err
		}
		if user.BeforeConnect != nil {
			if err := conns.Guard(func() error { return user.BeforeConnect(l.dialCtx, cc) }); err != nil {
				return l.endDial(err)
			}
		}
		l.tracers, cc.Tracer = tracersOf(cc.Tracer), &tracer{b, l}
		l.buildHandler = cc.BuildContextWatcherHandler
		// Wrapping in AfterNetConnect would hide TLS from SCRAM, and so turn off channel binding.
		dial := cc.DialFunc
		cc.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dial(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return b.wrapSocket(ctx, conn), nil
		}
		return nil
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	b.show(config)
	return pool, err
}

// show fills in the config of a pool that has taken what it needs. What is left
// is what its Config method returns, from which libraries such as River build
// pools of their own.
func (b *bridge) show(config *pgxpool.Config) {
	*config = *b.user.Copy()
	if size := b.conns.Gate().Config().MaxConns; size != min(int(config.MaxConns), largestPool) {
		if config.MaxConns = int32(size); config.New2Options != nil {
			config.New2Options.MaxConns = config.MaxConns
		}
	}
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
		return recipe{}, parsed.Rejected(err)
	}
	user := pool.Config()
	pool.Close()
	user.New2Options, user.ConnConfig.Connect2Options, user.ConnConfig.Tracer = &opts, &opts.Connection, opts.Connection.Tracer
	user.ConnConfig.BuildContextWatcherHandler = opts.Connection.BuildContextWatcherHandler

	r := recipe{user: user, connectTimeout: new2ConnectTimeout}
	if opts.ConnectTimeout != nil {
		r.connectTimeout = *opts.ConnectTimeout
	}
	r.build = func(ctx context.Context, b *bridge) (*pgxpool.Pool, error) {
		pool, err := pgxpool.New2(ctx, parsed.Text(), gatedOptions(opts, b))
		if err != nil {
			return nil, err
		}
		if config, ok := peek.Field[*pgxpool.Config](pool, "config"); ok {
			b.show(*config)
		}
		return pool, nil
	}
	r.control = func(text string) (driver.Connector, error) {
		if text == "" {
			return controlFromOptions(user.ConnConfig.Connect2String, opts), nil
		}
		own, err := dsn.Postgres(text)
		return controlFromOptions(own.Text(), opts), errors.Join(err, own.Err())
	}
	return r, nil
}

func gatedOptions(opts pgxpool.Options, b *bridge) pgxpool.Options {
	opts.MaxConns, opts.MinConns, opts.MinIdleConns = math.MaxInt32, new(int32), new(int32)
	opts.MaxConnLifetime, opts.MaxConnIdleTime, opts.HealthCheckPeriod = new(time.Duration), new(never), never
	opts.ConnectTimeout = new(time.Duration)
	opts.AfterConnect, opts.PrepareConn, opts.ShouldPing = b.afterConnect, b.prepareConn, b.shouldPing
	opts.AfterRelease, opts.BeforeClose = b.afterReleaseHook(), b.beforeClose
	opts.Connection.Tracer = &tracer{bridge: b}
	afterNetConnect := opts.Connection.AfterNetConnect
	opts.Connection.AfterNetConnect = func(ctx context.Context, info pgconn.ConnectionInfo, conn net.Conn) (_ net.Conn, err error) {
		if afterNetConnect != nil {
			if conn, err = afterNetConnect(ctx, info, conn); err != nil || conn == nil {
				return conn, err
			}
		}
		return b.wrapSocket(ctx, conn), nil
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
	return &failed{ctx, poolgate.ErrClosed}
}

func (noConnect) TraceConnectEnd(context.Context, pgx.TraceConnectEndData) {}

func (r recipe) limits() conns.Limits {
	return conns.Limits{
		Min: int(r.user.MinConns), MinIdle: int(r.user.MinIdleConns),
		Lifetime: r.user.MaxConnLifetime, Jitter: r.user.MaxConnLifetimeJitter, IdleTime: r.user.MaxConnIdleTime,
		CheckEvery: r.user.HealthCheckPeriod, ConnectTimeout: r.connectTimeout,
	}
}
