package doctor

import (
	"fmt"
	"slices"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
)

// Connections a second. Health checks and lifetimes stay well below the first.
const churning, storming = 5, 20

// The server counts connections up to a second late, so that over a short sample
// its rate can be this many times the clients' own.
const countingError = 2

// redials are the instances' own. They follow from some other fault, so they are never critical.
func (e *exam) redials() *finding {
	// A pool that grows dials too, but keeps what it gets.
	if e.flow.Dials-e.flow.Growth < churning {
		return nil
	}
	f := &finding{
		Kind: connectionStorm, Severity: warning, weight: e.flow.Dials,
		Summary: fmt.Sprintf("The poolgate instances replace %s connections a second.", inspect.Rate(e.flow.Dials-e.flow.Growth)),
		Next:    "Let their pools keep connections: raise the idle limit and the lifetime. Their logs say so if dials fail.",
	}
	f.because("They dialed %s times a second, and %s calls a second were cut short.", inspect.Rate(e.flow.Dials), inspect.Rate(e.flow.Abandoned))
	if 2*e.flow.Abandoned >= e.flow.Dials {
		f.Next = "A call that is cut short can cost its connection. Fix what holds the calls up, and the dials stop."
	}
	return f
}

// gaveUp returns how many of the backends were seen to wait for a lock, and have gone.
func (e *exam) gaveUp(backends []*inspect.Backend) (n int) {
	waited := map[uint64]bool{}
	for _, s := range e.window.Servers() {
		for _, b := range s.Backends {
			waited[b.ID] = s != e.Server && (waited[b.ID] || b.State == inspect.Locked)
		}
	}
	for _, b := range backends {
		if waited[b.ID] {
			n++
		}
	}
	return n
}

// storm leaves out the instances' own dials.
func (e *exam) storm() *finding {
	f := &finding{
		Kind: connectionStorm, Severity: warning,
		Next: "Find that client. Give it a pool that keeps its connections (idle limit as high as the open limit, a lifetime of minutes), and backoff between attempts.",
	}
	churn, ours, retrying := 0.0, countingError*max(0, e.flow.Dials-e.flow.Growth), false
	if servers := e.window.Servers(); e.seconds > 0 {
		growth := max(0, e.Server.Connections-servers[0].Connections)
		rate := e.rates.Connects - float64(growth)/e.seconds - ours
		surge := growth >= max(20, e.Server.Slots()/4) && float64(growth)/e.seconds >= churning
		if rate >= churning || surge {
			churn = max(rate, float64(growth)/e.seconds)
			f.because("%s took %s connections a second, and went from %d to %d open.", e.Server.Product, inspect.Rate(e.rates.Connects), servers[0].Connections, e.Server.Connections)
			newcomers := inspect.Newcomers(servers)
			f.showSources(newcomers, "of the new sessions seen came")
			f.backends = e.where(func(b *inspect.Backend) bool {
				return slices.ContainsFunc(newcomers, func(n *inspect.Backend) bool { return n.ID == b.ID })
			})
			if e.flow.Dials >= 1 {
				f.because("The poolgate instances dialed %s times a second.", inspect.Rate(e.flow.Dials))
			}
			// Samples miss the briefest waits, and the newest sessions have not given up yet.
			if n := e.gaveUp(newcomers); 4*(float64(n)/e.seconds-e.flow.Dials) >= churn {
				retrying = true
				f.because("%d of the %d new sessions seen waited for a lock, and left.", n, len(newcomers))
			}
		}
	}
	for _, p := range e.Poolers {
		samples, seconds := e.window.Poolers(p.Addr)
		stayed, gone := map[string]bool{}, []string{}
		for i, sample := range slices.Backward(samples) {
			for _, client := range sample.Clients {
				if !stayed[client] && i < len(samples)-1 {
					gone = append(gone, client)
				}
				stayed[client] = true
			}
		}
		// One wave of departures is a rollout, unless others took their place.
		if n := min(len(gone), len(stayed)-len(samples[0].Clients)); n > 0 && float64(n) >= (churning+ours)*seconds {
			churn = max(churn, float64(n)/seconds-ours)
			f.because("At least %s clients a second came and went at PgBouncer %s, most from %s.", inspect.Rate(float64(n)/seconds), p.Addr, groupBy(gone, inspect.Host)[0].key)
		}
	}
	f.weight, f.Summary = churn, fmt.Sprintf("Short-lived connections: %s a second.", inspect.Rate(churn))
	if retrying {
		f.Next = "These are callers that time out on a lock, lose their connection and dial again. Free the lock first."
	} else if churn >= storming {
		f.Severity, f.Summary = critical, fmt.Sprintf("A connection storm: %s new connections a second.", inspect.Rate(churn))
	}
	if churn == 0 {
		return nil
	}
	return f
}
