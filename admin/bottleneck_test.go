package admin

import (
	"strings"
	"testing"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

// These causes need a pool, which a bare gate cannot stand in for.
func TestSentenceTellsTheDatabaseFromTheApplication(t *testing.T) {
	for want, change := range map[string]func(*adminapi.Status){
		"The pool is full":            func(*adminapi.Status) {},
		"The pool has room":           func(s *adminapi.Status) { s.Running, s.Recent.Busy = 2, 2 },
		"beyond 10 connections":       func(s *adminapi.Status) { s.MaxConns = 80 },
		"90% of that time outside":    func(s *adminapi.Status) { s.Operations[0].Recent.SQL.Mean = 0.002 },
		"Connections are slow to":     func(s *adminapi.Status) { s.Conns.Connecting = 8 },
		"taking connections: refused": func(s *adminapi.Status) { s.Conns.Breaker, s.Conns.LastDialError = poolgate.BreakerOpen, "refused" },
	} {
		times := adminapi.Times{Mean: 0.02, P50: 0.02}
		busy := adminapi.Usage{Running: 10, Waiting: 40, Recent: adminapi.Recent{Goodput: 500, Busy: 10, Wait: times, Hold: times, SQL: times}}
		s := adminapi.Status{
			Mode: poolgate.Enforce, MaxConns: 10, Limit: 10, Usage: busy,
			Classes: []adminapi.Class{{Name: poolgate.Default, Usage: busy}}, Operations: []adminapi.Operation{{Name: "web", Usage: busy}},
		}
		if change(&s); !strings.Contains(diagnose(&s).Sentence, want) {
			t.Errorf("got %q, want %q", diagnose(&s).Sentence, want)
		}
	}
}
