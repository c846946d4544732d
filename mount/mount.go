// Package mount gives all of a process's pools what they need in production, in
// one call: the config file, the admin page and API, health checks, and a
// shutdown that loses no request. It is made of the packages config, admin and
// health, which can also be used apart.
package mount

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"reflect"
	"sync"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/health"
)

// Config describes a [Service].
type Config struct {
	// Addr is where the service listens, such as ":9090". Empty means that it
	// does not, and that you serve it as an [http.Handler].
	Addr string
	// File is the config file of all the pools. Empty means none.
	File string
	// Admin says who may use the page and the API. With no token and no
	// authorizer, the token is that in the environment variable POOLGATE_TOKEN.
	Admin admin.Config
	// Health adjusts the checks. Each pool is probed with a ping; a Probe given
	// here replaces that of the main pool.
	Health health.Config
	// LameDuck is how long the process goes on serving, unready, at the start of
	// a shutdown, so that a load balancer stops sending it work.
	LameDuck time.Duration
	// Grace is how long [Service.Serve] then waits for work to end. Zero means 20 seconds.
	Grace time.Duration
}

// Gated is a *pgxgate.Pool or a *sqlgate.Pool.
type Gated interface {
	Gate() *poolgate.Gate
	DB() *sql.DB
	Shutdown(context.Context) error
}

// Named is a pool and its name, from [Pool].
type Named struct {
	name string
	pool Gated
}

// Pool gives a pool the name by which the config file, the page, poolgate ctl and
// the metrics know it: up to 64 letters, digits, - and _.
func Pool(name string, pool Gated) Named { return Named{name, pool} }

// Service serves the admin page and API under /poolgate/, and the health checks
// /livez, /readyz and /healthz. It is safe for concurrent use.
type Service struct {
	cfg      Config
	pools    []Named
	checkers []*health.Checker // one for each pool
	manager  *config.Manager
	admin    *admin.Handler
	mux      *http.ServeMux
	server   *http.Server
	listener net.Listener // nil without Config.Addr

	mu             sync.Mutex
	servers, stops []func(context.Context) error // from Serve, and from OnShutdown

	shutdown    sync.Once
	shutdownErr error
	ended       chan struct{} // closed after the shutdown
}

// Start reads the config file into the pools, and starts to serve. The first
// pool is the main one: readiness follows it, and so does any key of the file or
// call of the API that names no pool.
//
// The pools are closed by [Service.Shutdown]. If Start fails they stay open, and
// nothing else is left running.
func Start(cfg Config, pools ...Named) (*Service, error) {
	if a := &cfg.Admin; a.Token == "" && a.ReadToken == "" && a.Authorize == nil {
		if a.Token = os.Getenv("POOLGATE_TOKEN"); a.Token == "" {
			return nil, errors.New("mount: the admin page needs a token; set POOLGATE_TOKEN, such as from `openssl rand -hex 16`, or Config.Admin")
		}
	}
	if cfg.LameDuck < 0 || cfg.Grace < 0 {
		return nil, fmt.Errorf("mount: Config.LameDuck is %v and Config.Grace %v; want zero or more", cfg.LameDuck, cfg.Grace)
	}
	cfg.Grace = cmp.Or(cfg.Grace, 20*time.Second)
	s := &Service{cfg: cfg, pools: pools, mux: http.NewServeMux(), ended: make(chan struct{})}
	if err := s.start(); err != nil {
		s.stopServing()
		return nil, err
	}
	return s, nil
}

func (s *Service) start() (err error) {
	var gates []config.Pool
	for _, p := range s.pools {
		if v := reflect.ValueOf(p.pool); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
			return fmt.Errorf("mount: the pool %q is nil", p.name)
		}
		gates = append(gates, config.Pool{Name: p.name, Gate: p.pool.Gate()})
	}
	if err := s.startChecks(); err != nil {
		return err
	}
	if s.manager, err = config.ManageAll(config.Options{File: s.cfg.File}, gates...); err != nil {
		return err
	}
	if s.admin, err = admin.New(s.manager, s.cfg.Admin); err != nil {
		return err
	}
	s.mux.Handle("/poolgate/", s.admin)
	s.mux.Handle("GET /livez", s.checkers[0].Liveness())
	s.mux.Handle("GET /readyz", s.checkers[0].Readiness())
	s.mux.HandleFunc("GET /healthz", s.serveHealth)
	if s.cfg.Addr == "" {
		return nil
	}
	if s.listener, err = net.Listen("tcp", s.cfg.Addr); err != nil {
		return fmt.Errorf("mount: Config.Addr: %w", err)
	}
	s.server = &http.Server{Handler: s, ReadTimeout: 10 * time.Second, IdleTimeout: time.Minute}
	go func() { _ = s.server.Serve(s.listener) }() // it ends with stopServing
	return nil
}

func (s *Service) stopServing() {
	if s.server != nil {
		// Serve may not yet have told the server of the listener.
		_, _ = s.server.Close(), s.listener.Close()
	}
	if s.admin != nil {
		s.admin.Close()
	}
	if s.manager != nil {
		s.manager.Close()
	}
}

// ServeHTTP implements [http.Handler]. Keep it outside httpgate's middleware.
func (s *Service) ServeHTTP(w http.ResponseWriter, r *http.Request) { s.mux.ServeHTTP(w, r) }

// Handle adds a route, such as that of the metrics, as [http.ServeMux.Handle]
// does. It is not guarded by the admin token.
func (s *Service) Handle(pattern string, handler http.Handler) { s.mux.Handle(pattern, handler) }

// Addr returns the address that the service listens on, or nil.
func (s *Service) Addr() net.Addr {
	if s.listener == nil {
		return nil
	}
	return s.listener.Addr()
}

// Manager returns the manager of the main pool, for metrics, phases or a fleet.
// [config.Manager.Of] returns that of another.
func (s *Service) Manager() *config.Manager { return s.manager }
