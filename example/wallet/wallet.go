// Package wallet is an example service: accounts, transfers that happen once,
// cached balances and an export, over HTTP and gRPC.
//
// It has no authentication. It believes the X-Tenant header, where a real
// service would take the tenant from the caller's credentials.
package wallet

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/fallback"
	"github.com/poolgate/poolgate/health"
	"github.com/poolgate/poolgate/idempotent"
	"github.com/poolgate/poolgate/outbox"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/retry"
	"github.com/poolgate/poolgate/retry/pgxretry"
)

// Config describes a [Service]. Only DSN is needed.
type Config struct {
	DSN, ReplicaDSN string
	MaxConns        int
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
	HTTP   *http.ServeMux
	GRPC   *grpc.Server
	Gate   *poolgate.Gate
	Health *health.Checker

	cfg      Config
	keys     *idempotent.Store[pgx.Tx]
	events   *outbox.Outbox[pgx.Tx]
	reads    *fallback.Reads[*pgxpool.Pool]
	balances *fallback.Cache[int64, int64]
	closers  []func()
}

// Open creates the tables and accounts that are missing.
func Open(ctx context.Context, cfg Config) (*Service, error) {
	if cfg.TransferDelay < 0 || cfg.ExportDelay < 0 {
		return nil, fmt.Errorf("the delays are %v and %v; want zero or more", cfg.TransferDelay, cfg.ExportDelay)
	}
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	s := &Service{cfg: cfg}
	if err := s.open(ctx); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Service) open(ctx context.Context) error {
	pool, err := pgxgate.Open(ctx, s.cfg.DSN, poolgate.Config{
		MaxConns: s.cfg.MaxConns,
		Breaker:  poolgate.BreakerConfig{Wait: 800 * time.Millisecond, For: 30 * time.Second},
		Logger:   s.cfg.Logger,
	})
	if err != nil {
		return err
	}
	s.Gate, s.closers = pool.Gate(), append(s.closers, func() { pool.Close() })
	if s.Health, err = health.New(s.Gate, health.Config{Probe: pool.Pgx().Ping}); err != nil {
		return err
	}
	if err := s.openWrites(ctx, pool.Pgx()); err != nil {
		return err
	}
	if err := s.openReads(ctx, pool.Pgx()); err != nil {
		return err
	}
	if s.HTTP, err = s.routes(); err != nil {
		return err
	}
	if s.GRPC, err = s.grpcServer(); err != nil {
		return err
	}
	s.startRelay()
	return nil
}

func (s *Service) openWrites(ctx context.Context, pool *pgxpool.Pool) error {
	db, err := pgxretry.New(pool, retry.Config{})
	if err != nil {
		return err
	}
	if s.keys, err = idempotent.New(db, idempotent.Config{Logger: s.cfg.Logger}); err != nil {
		return err
	}
	s.closers = append(s.closers, s.keys.Close)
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

func (s *Service) openReads(ctx context.Context, pool *pgxpool.Pool) (err error) {
	cfg := fallback.Config[*pgxpool.Pool]{Logger: s.cfg.Logger}
	if s.cfg.ReplicaDSN != "" {
		replica, err := pgxgate.Open(ctx, s.cfg.ReplicaDSN, poolgate.Config{MaxConns: 4, Logger: s.cfg.Logger})
		if err != nil {
			return fmt.Errorf("the replica: %w", err)
		}
		s.closers = append(s.closers, func() { replica.Close() })
		cfg.Replicas = append(cfg.Replicas, fallback.Replica[*pgxpool.Pool]{DB: replica.Pgx()})
	}
	if s.reads, err = fallback.NewPgx(pool, cfg); err != nil {
		return err
	}
	s.closers = append(s.closers, s.reads.Close)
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
	s.closers = append(s.closers, relay.Wait, stop)
}

// Close stops the relay and closes the pools.
func (s *Service) Close() {
	for _, closer := range slices.Backward(s.closers) {
		closer()
	}
	s.closers = nil
}
