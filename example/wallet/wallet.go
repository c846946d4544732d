// Package wallet is an example service: accounts, transfers that happen once,
// cached balances and an export, over HTTP and gRPC.
//
// It has no authentication. It believes the X-Tenant header, where a real
// service would take the tenant from the caller's credentials.
package wallet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"

	"github.com/poolgate/poolgate"
	promgate "github.com/poolgate/poolgate/contrib/prometheus"
	"github.com/poolgate/poolgate/fallback"
	"github.com/poolgate/poolgate/fleet"
	"github.com/poolgate/poolgate/idempotent"
	"github.com/poolgate/poolgate/mount"
	"github.com/poolgate/poolgate/outbox"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/retry"
	"github.com/poolgate/poolgate/retry/pgxretry"
)

// Config describes a [Service]. It needs a DSN, and an admin token in Mount or POOLGATE_TOKEN.
type Config struct {
	DSN, ReplicaDSN string
	MaxConns        int
	Mount           mount.Config
	// Fleet, if it has a Budget, is shared by the primary pools of all instances.
	Fleet fleet.Config
	// TransferDelay and ExportDelay are slept in the database, so that a laptop
	// can overload it.
	TransferDelay, ExportDelay time.Duration
	// Deliver publishes the event of a transfer. Nil logs it at debug level.
	Deliver func(context.Context, outbox.Delivery) error
	Logger  *slog.Logger
}

// Service is a wallet whose database is open and whose relay is running. The
// caller serves HTTP and GRPC.
type Service struct {
	// HTTP has the API behind the middleware, and the health checks outside it.
	HTTP http.Handler
	GRPC *grpc.Server
	Gate *poolgate.Gate
	// Ops has the admin page and the metrics, and shuts the service down.
	Ops *mount.Service

	cfg      Config
	keys     *idempotent.Store[pgx.Tx]
	events   *outbox.Outbox[pgx.Tx]
	reads    *fallback.Reads[*pgxpool.Pool]
	balances *fallback.Cache[int64, int64]
}

// Open creates the tables and accounts that are missing.
func Open(ctx context.Context, cfg Config) (*Service, error) {
	if cfg.TransferDelay < 0 || cfg.ExportDelay < 0 {
		return nil, fmt.Errorf("the delays are %v and %v; want zero or more", cfg.TransferDelay, cfg.ExportDelay)
	}
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	s := &Service{cfg: cfg}
	primary, replica, err := s.openPools(ctx)
	if err != nil {
		return nil, err
	}
	if err := s.open(ctx, primary, replica); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// openPools returns a nil replica if there is none.
func (s *Service) openPools(ctx context.Context) (primary, replica *pgxgate.Pool, err error) {
	primary, err = pgxgate.Open(ctx, s.cfg.DSN, poolgate.Config{
		MaxConns: s.cfg.MaxConns,
		Breaker:  poolgate.BreakerConfig{Wait: 800 * time.Millisecond, For: 30 * time.Second},
		Logger:   s.cfg.Logger,
	})
	if err != nil {
		return nil, nil, err
	}
	pools := []mount.Named{mount.Pool("primary", primary)}
	if s.cfg.ReplicaDSN != "" {
		if replica, err = pgxgate.Open(ctx, s.cfg.ReplicaDSN, poolgate.Config{MaxConns: 4, Logger: s.cfg.Logger}); err != nil {
			primary.Close()
			return nil, nil, fmt.Errorf("the replica: %w", err)
		}
		pools = append(pools, mount.Pool("replica", replica))
	}
	if s.Ops, err = mount.Start(s.cfg.Mount, pools...); err != nil {
		if primary.Close(); replica != nil {
			replica.Close()
		}
		return nil, nil, err
	}
	s.Gate = primary.Gate()
	return primary, replica, nil
}

func (s *Service) open(ctx context.Context, primary, replica *pgxgate.Pool) error {
	if err := s.joinFleet(ctx); err != nil {
		return err
	}
	if err := s.openWrites(ctx, primary.Pgx()); err != nil {
		return err
	}
	if err := s.openReads(primary.Pgx(), replica); err != nil {
		return err
	}
	routes, err := s.routes()
	if err != nil {
		return err
	}
	if s.GRPC, err = s.grpcServer(); err != nil {
		return err
	}
	metrics := promgate.All(s.Ops.Manager())
	s.Ops.Handle("GET /metrics", metrics.Handler())
	s.HTTP = metrics.Instrument(routes)
	s.startRelay()
	return nil
}

func (s *Service) joinFleet(ctx context.Context) error {
	cfg := s.cfg.Fleet
	if cfg.Budget == 0 {
		return nil
	}
	cfg.Service, cfg.Manager = "wallet", s.Ops.Manager()
	member, err := fleet.Join(ctx, s.Gate, cfg)
	if err == nil {
		s.Ops.OnShutdown(func(context.Context) error { return member.Close() })
	}
	return err
}

// onShutdown has stop called before the pools close.
func (s *Service) onShutdown(stop func()) {
	s.Ops.OnShutdown(func(context.Context) error {
		stop()
		return nil
	})
}

func (s *Service) openWrites(ctx context.Context, pool *pgxpool.Pool) error {
	db, err := pgxretry.New(pool, retry.Config{})
	if err != nil {
		return err
	}
	if s.keys, err = idempotent.New(db, idempotent.Config{Logger: s.cfg.Logger}); err != nil {
		return err
	}
	s.onShutdown(s.keys.Close)
	if s.events, err = outbox.New(db, outbox.Config{Logger: s.cfg.Logger}); err != nil {
		return err
	}
	if err := db.Tx(ctx, createAccounts); err != nil {
		return err
	}
	if err := s.keys.Migrate(ctx); err != nil {
		return err
	}
	return s.events.Migrate(ctx)
}

func (s *Service) openReads(pool *pgxpool.Pool, replica *pgxgate.Pool) (err error) {
	cfg := fallback.Config[*pgxpool.Pool]{Logger: s.cfg.Logger}
	if replica != nil {
		cfg.Replicas = append(cfg.Replicas, fallback.Replica[*pgxpool.Pool]{DB: replica.Pgx()})
	}
	if s.reads, err = fallback.NewPgx(pool, cfg); err != nil {
		return err
	}
	s.onShutdown(s.reads.Close)
	s.balances, err = fallback.NewCache(s.reads, fallback.CacheConfig{}, loadBalance)
	return err
}

func (s *Service) startRelay() {
	deliver := s.cfg.Deliver
	if deliver == nil {
		deliver = func(ctx context.Context, d outbox.Delivery) error {
			s.cfg.Logger.DebugContext(ctx, "event", "topic", d.Topic, "id", d.ID)
			return nil
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	var relay sync.WaitGroup
	relay.Go(func() {
		if err := s.events.Relay(ctx, deliver); err != nil {
			s.cfg.Logger.Error("the relay stopped", "error", err)
		}
	})
	s.onShutdown(func() {
		stop()
		relay.Wait()
	})
}

// Close shuts the service down in order, and gives its work ten seconds to end.
func (s *Service) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), s.cfg.Mount.LameDuck+10*time.Second)
	defer cancel()
	return s.Ops.Shutdown(ctx)
}
