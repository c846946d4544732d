package inspect

import (
	"slices"
	"strings"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

// Window is snapshots in order of time. It is never empty.
type Window []*Snapshot

// Last returns the newest snapshot.
func (w Window) Last() *Snapshot { return w[len(w)-1] }

// Servers returns the samples of the server.
func (w Window) Servers() (servers []*Server) {
	for _, s := range w {
		if s.Server != nil {
			servers = append(servers, s.Server)
		}
	}
	return servers
}

// Mean averages a count over the samples of the server.
func (w Window) Mean(count func(*Server) int) float64 {
	servers, sum := w.Servers(), 0
	for _, s := range servers {
		sum += count(s)
	}
	return float64(sum) / float64(max(1, len(servers)))
}

// Rates returns the server's totals per second, and the seconds that they
// cover. Those are zero without two samples from one login.
func (w Window) Rates() (rates Totals, seconds float64) {
	last := w.Last().Server
	if last == nil {
		return rates, 0
	}
	servers := slices.DeleteFunc(w.Servers(), func(s *Server) bool { return s.login != last.login })
	if len(servers) < 2 {
		return rates, 0
	}
	then, now := servers[0].Totals, last.Totals
	seconds = last.at.Sub(servers[0].at).Seconds()
	rate := func(then, now float64) float64 { return max(0, now-then) / seconds }
	return Totals{
		// The sessions that we saw arrive stand in for a counter that is late or missing.
		Connects:  max(rate(then.Connects, now.Connects), rate(0, float64(len(Newcomers(servers))))),
		Completed: rate(then.Completed, now.Completed), Commits: rate(then.Commits, now.Commits),
		Rollbacks: rate(then.Rollbacks, now.Rollbacks), Conflicts: rate(then.Conflicts, now.Conflicts),
		Refused: rate(then.Refused, now.Refused), Spills: rate(then.Spills, now.Spills), DiskReads: rate(then.DiskReads, now.DiskReads),
	}, seconds
}

// Newcomers returns, once each, the backends that the first sample lacks.
func Newcomers(servers []*Server) (newcomers []*Backend) {
	seen := map[uint64]bool{}
	for i, s := range servers {
		for _, b := range s.Backends {
			if !seen[b.ID] && i > 0 {
				newcomers = append(newcomers, b)
			}
			seen[b.ID] = true
		}
	}
	return newcomers
}

// Poolers returns the samples of the PgBouncer at addr, and the seconds that
// they cover.
func (w Window) Poolers(addr string) (samples []*Pooler, seconds float64) {
	for _, s := range w {
		for _, p := range s.Poolers {
			if p.Addr == addr {
				samples = append(samples, p)
				seconds = p.at.Sub(samples[0].at).Seconds()
			}
		}
	}
	return samples, seconds
}

// Transactions returns how many a second a PgBouncer passed to a database.
func (w Window) Transactions(addr, database string) (rate float64, known bool) {
	samples, seconds := w.Poolers(addr)
	if seconds == 0 {
		return 0, false
	}
	key := strings.ToLower(database)
	return max(0, samples[len(samples)-1].transactions.Float(key)-samples[0].transactions.Float(key)) / seconds, true
}

// Flow is calls per second at instances, and the calls that wait or run now.
type Flow struct {
	// Completed leaves out the calls that were Abandoned.
	Completed, Abandoned, Repeats, Dials float64
	// Growth is the dials that added to the open connections.
	Growth float64
	// Refused leaves out what an operator has blocked.
	Refused          float64
	Running, Waiting int
}

// Calls is all that ended, in whatever way.
func (f Flow) Calls() float64 { return f.Completed + f.Abandoned + f.Refused }

// Flow adds up the classes that include accepts, over the window. An instance
// that restarted or only just answered gives its own recent rates.
func (w Window) Flow(include func(*Instance, poolgate.Class) bool) (f Flow) {
	before := map[*adminclient.Client]*Instance{}
	for _, i := range w[0].Instances {
		before[i.Client] = i
	}
	for _, now := range w.Last().Instances {
		then, seconds := before[now.Client], 0.0
		if then != nil && then.Started.Equal(now.Started) {
			seconds = now.Now.Sub(then.Now).Seconds()
		}
		rate := func(then, now uint64) float64 { return float64(now-min(then, now)) / seconds }
		if seconds > 0 {
			f.Dials += rate(then.Conns.Dials, now.Conns.Dials)
			f.Growth += float64(max(0, now.Conns.Open-then.Conns.Open)) / seconds
		}
		for _, c := range now.Classes {
			if !include(now, c.Name) {
				continue
			}
			r := c.Recent
			if seconds > 0 {
				var old adminapi.Total
				if i := slices.IndexFunc(then.Classes, func(o adminapi.Class) bool { return o.Name == c.Name }); i >= 0 {
					old = then.Classes[i].Total
				}
				r = adminapi.Recent{Abandoned: rate(old.Abandoned, c.Total.Abandoned), Repeats: rate(old.Repeats, c.Total.Repeats), Refused: adminapi.Counts[float64]{}}
				r.Goodput = rate(old.Finished, c.Total.Finished) - r.Abandoned
				for reason, n := range c.Total.Refused {
					r.Refused[reason] = rate(old.Refused[reason], n)
				}
			}
			f.Completed, f.Abandoned, f.Repeats = f.Completed+r.Goodput, f.Abandoned+r.Abandoned, f.Repeats+r.Repeats
			f.Running, f.Waiting = f.Running+c.Running, f.Waiting+c.Waiting
			for reason, n := range r.Refused {
				if reason != poolgate.ReasonBlocked {
					f.Refused += n
				}
			}
		}
	}
	return f
}

// AllClasses is for [Window.Flow].
func AllClasses(*Instance, poolgate.Class) bool { return true }
