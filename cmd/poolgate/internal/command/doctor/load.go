package doctor

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
)

// failing is the failures a second that are worth a finding.
const failing = 5

// repeatShare returns the part of the instances' calls that were declared repeats.
func (e *exam) repeatShare() float64 { return min(1, e.flow.Repeats/max(e.flow.Calls(), 1)) }

// failures returns the transactions a second that the server saw fail. Some
// clients end every read with a rollback, which alone is no failure.
func (e *exam) failures() float64 {
	if e.Server == nil || !e.Server.IsPostgres() {
		return e.rates.Conflicts
	}
	voluntary, aborted := false, false
	for _, s := range e.window.Servers() {
		for _, b := range s.Backends {
			voluntary = voluntary || strings.HasPrefix(strings.ToLower(b.Query), "rollback")
			aborted = aborted || b.State == inspect.Aborted && b.InState < 1
		}
	}
	if voluntary && !aborted {
		return e.rates.Conflicts
	}
	return e.rates.Rollbacks
}

// retries leaves the failures that prepared statements explain to that finding.
func (e *exam) retries(prepared *finding) *finding {
	f := &finding{
		Kind: retries, Severity: warning,
		Next: "Stop the repeats now, at the gateway" + e.ifGated(" or with poolgate ctl freeze-retries") + ". Then retry in one layer only, with backoff and a budget.",
	}
	if share := e.repeatShare(); share >= 0.25 && e.flow.Repeats >= failing {
		f.weight, f.Summary = e.flow.Repeats, fmt.Sprintf("Retry amplification: %.0f%% of the calls are repeats.", 100*share)
		f.because("%s of %s calls a second belong to requests marked as a retry or a hedge.", inspect.Rate(e.flow.Repeats), inspect.Rate(e.flow.Calls()))
	}
	// The calls that the instances cut short are counted above, if they are repeats.
	if failed := e.failures(); prepared == nil && failed-countingError*e.flow.Abandoned >= failing && 3*failed >= e.rates.Commits {
		if f.Summary == "" {
			f.weight, f.Summary = failed, fmt.Sprintf("Likely retry amplification: %.0f%% of the transactions fail.", 100*failed/(failed+e.rates.Commits))
		}
		f.because("The server saw %s fail a second (%s by deadlock or lock timeout), against %s commits. It cannot tell a repeat from a new attempt; its log names the errors.",
			inspect.Rate(failed), inspect.Rate(e.rates.Conflicts), inspect.Rate(e.rates.Commits))
	}
	if f.Summary == "" {
		return nil
	}
	if e.flow.Refused > 0 {
		f.Severity = critical
		f.because("The instances refuse %s calls a second.", inspect.Rate(e.flow.Refused))
	}
	return f
}

var sqlPrepare = regexp.MustCompile(`(?i)^(prepare|execute|deallocate) `)

// prepared looks for named statements where a client's next transaction may get
// another backend. PgBouncer can track those of the protocol, but never SQL's PREPARE.
func (e *exam) prepared() *finding {
	f := &finding{
		Kind: preparedInTx, Severity: warning, Summary: "Prepared statements are used through PgBouncer in transaction mode.",
		Next: "Set max_prepared_statements above 0 (PgBouncer 1.21 or later; it does not cover SQL's PREPARE), or turn them off in the driver: " +
			"default_query_exec_mode=exec for pgx, prepareThreshold=0 for JDBC.",
	}
	var bySQL, bound *inspect.Backend
	left := 0
	for _, s := range e.window {
		if s.Server != nil && s.Server.Pooled {
			left = max(left, s.Server.Prepared)
		}
		for _, p := range s.Poolers {
			for _, pool := range p.Pools {
				for _, b := range pool.Backends {
					switch {
					case pool.Mode == "session":
					case sqlPrepare.MatchString(b.Query) && !strings.HasPrefix(strings.ToLower(b.Query), "prepare transaction"):
						bySQL = b
					case !p.TracksPrepared && strings.Contains(b.Query, "$1"):
						bound = b
					}
				}
			}
		}
	}
	failed := e.failures()
	fails := failed >= 1 && 20*failed >= e.rates.Commits
	if left > 0 {
		f.because("A backend that the pooler lent us had %s of other clients.", inspect.Count(left, "named statement"))
	}
	switch {
	case bySQL != nil:
		f.because("%v", bySQL)
	case bound != nil && (fails || left > 0):
		f.because("The pool tracks no prepared statements, and runs statements with parameters: %v", bound)
	case bound != nil:
		e.doubts = append(e.doubts, "whether PgBouncer's clients name their prepared statements: point --dsn through PgBouncer, as the service's user")
	}
	if len(f.Evidence) == 0 {
		return nil
	}
	if left == 0 && bySQL == nil {
		f.Summary = "Prepared statements probably fail through PgBouncer in transaction mode."
	}
	if fails {
		f.Severity, f.weight = critical, failed
		f.because("%s transactions a second fail. Look for SQLSTATE 42P05 or 26000 in the server's log.", inspect.Rate(failed))
	}
	return f
}
