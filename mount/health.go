package mount

import (
	"context"
	"database/sql"
	"encoding/json"
	"net/http"
	"sync"

	"github.com/poolgate/poolgate/health"
	"github.com/poolgate/poolgate/internal/pool/virtual"
)

func (s *Service) startChecks() error {
	for i, p := range s.pools {
		cfg := s.cfg.Health
		if i > 0 || cfg.Probe == nil {
			cfg.Probe = p.ping
		}
		checker, err := health.New(p.pool.Gate(), cfg)
		if err != nil {
			return err
		}
		s.checkers = append(s.checkers, checker)
	}
	return nil
}

func (p Named) ping(ctx context.Context) error {
	db := p.pool.DB()
	// A migration tool closes the handle that it was given, and a pgx pool lives on.
	if pgx, ok := p.pool.(interface{ OpenDB() *sql.DB }); ok && virtual.GateOf(db) == nil {
		db = pgx.OpenDB()
		defer db.Close()
	}
	return db.PingContext(ctx)
}

// serveHealth reports on every pool, and gives the worst of their statuses as its own.
func (s *Service) serveHealth(w http.ResponseWriter, r *http.Request) {
	reports := make([]health.Report, len(s.checkers))
	var checks sync.WaitGroup
	for i, checker := range s.checkers {
		checks.Go(func() { reports[i] = checker.Check(r.Context()) })
	}
	checks.Wait()
	reply := struct {
		health.Report
		Pools map[string]health.Report `json:"pools"`
	}{reports[0], map[string]health.Report{}}
	for i, report := range reports {
		reply.Pools[s.pools[i].name] = report
		if reply.Status == health.Up || reply.Status == health.Busy && report.Status == health.Down {
			reply.Report = report
		}
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	if reply.Status == health.Down {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(reply) // it fails only if the client has left
}
