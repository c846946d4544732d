package doctor

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/plan"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/diagnosis"
)

// A pool in transaction mode queues briefly when all is well.
const noticeableWait, harmfulWait inspect.Seconds = 0.05, 0.25

func (e *exam) fullPoolers() (found []*finding) {
	for _, p := range e.Poolers {
		for _, pool := range p.Pools {
			found = append(found, e.fullPool(p, pool))
		}
		if n := len(p.Clients); p.MaxClients > 0 && 10*(n+1) >= 9*p.MaxClients {
			f := &finding{
				Kind: poolerFull, Severity: warning, Summary: fmt.Sprintf("PgBouncer %s is running out of client slots.", p.Addr),
				Next: "Shrink the clients' pools (poolgate plan), or raise max_client_conn, which costs little.",
			}
			if f.because("%d clients of max_client_conn %d", n, p.MaxClients); n+1 >= p.MaxClients {
				f.Severity = critical
			}
			found = append(found, f)
		}
	}
	return found
}

func (e *exam) fullPool(p *inspect.Pooler, pool *inspect.Pool) *finding {
	samples, _ := e.window.Poolers(p.Addr)
	queued, most, longest := 0, 0, inspect.Seconds(0)
	for _, sample := range samples {
		for _, then := range sample.Pools {
			if then.Name() == pool.Name() && then.Waiting > 0 && then.LongestWait >= noticeableWait {
				queued, most, longest = queued+1, max(most, then.Waiting), max(longest, then.LongestWait)
			}
		}
	}
	if 2*queued < len(samples) && (pool.Waiting == 0 || pool.LongestWait < e.tooLong) {
		return nil
	}
	f := &finding{
		Kind: poolerFull, Severity: warning, weight: float64(most), backends: pool.Backends,
		shortage: fmt.Sprintf("PgBouncer's pool %s, for which up to %d clients wait", pool.Name(), most),
		Summary:  fmt.Sprintf("PgBouncer's pool %s is full.", pool.Name()),
		Next:     "Shorten what holds its servers, or shrink the clients' pools so that callers queue where they can be refused. Raise pool_size only if the database has room.",
	}
	if longest >= harmfulWait {
		f.Severity = critical
	}
	f.because("Up to %s waited at %s, for up to %v, in %d of %d samples.", inspect.Count(most, "client"), p.Addr, longest, queued, len(samples))
	f.because("%d servers are in use of a pool_size of %d, in %s mode.", pool.Running, pool.Size, pool.Mode)
	switch {
	case pool.Mode == "session" && !pool.Paused && pool.Servers >= pool.Size && e.Server != nil:
		f.Next = e.endIdlers(pool.Backends, inspect.ChooseIdle) + f.Next
	case pool.Paused:
		f.Summary, f.Next = fmt.Sprintf("PgBouncer's pool %s is paused.", pool.Name()), "Run RESUME on the console, once whoever paused it is done."
	case pool.Servers < pool.Size:
		f.Summary = fmt.Sprintf("Clients wait for PgBouncer's pool %s, which cannot reach its size.", pool.Name())
		f.Next = "Look in PgBouncer's log for failing logins, and at max_db_connections and max_user_connections."
	}
	return f
}

func (e *exam) peak() (peak int) {
	for _, s := range e.window.Servers() {
		peak = max(peak, s.Connections)
	}
	return peak
}

func (e *exam) headroom() *finding {
	f := &finding{
		Kind: noHeadroom, Severity: critical, Summary: "No admin headroom: the server is out of connections.",
		Next: "Keep an administrator's session open now. Shrink the pools" + e.ifGated(" (poolgate ctl resize)") +
			", connect the services without administrator rights, and reserve slots for those who have them.",
	}
	s := e.Server
	if s == nil {
		if f.because("The server refused our own connection as one too many."); e.TurnedAway {
			f.Next = "Run this again as an administrator, who has a reserved slot, to see who has the connections. " + f.Next
			return f
		}
		return nil
	}
	free := s.Slots() - e.peak()
	if free > max(1, s.Slots()/20) && e.rates.Refused == 0 {
		return nil
	}
	f.backends, f.shortage = s.Backends, "the server, which is at its limit"
	f.Next = e.endIdlers(s.Backends, inspect.ChooseIdle) + f.Next
	if free > 0 && e.rates.Refused == 0 {
		f.Severity, f.Summary = warning, fmt.Sprintf("Little admin headroom: the server has %s left.", inspect.Count(free, "connection"))
	}
	f.because("Up to %d connections were open, of max_connections %d less %d reserved.", e.peak(), s.MaxConnections, s.Reserved)
	if e.rates.Refused > 0 {
		f.because("The server refuses %s connections a second.", inspect.Rate(e.rates.Refused))
	}
	if n := len(e.where(func(b *inspect.Backend) bool { return b.Superuser })); n > s.Reserved {
		f.because("%d sessions are superusers', and such sessions can take the reserved slots too.", n)
	}
	if !s.MayUseReserved {
		f.because("This role cannot use a reserved slot.")
	}
	f.showSources(s.Backends, "are")
	return f
}

// planned returns the most connections that the plan lets reach the database.
func planned(r *plan.Report) plan.Limit { return r.Limits[len(r.Limits)-1] }

// unopened returns how many more connections the pools that we see may open,
// and how many they have.
func (e *exam) unopened() (more, open int) {
	for _, p := range e.Poolers {
		for _, pool := range p.Pools {
			more, open = more+max(0, pool.Size-pool.Servers), open+pool.Servers
		}
	}
	if len(e.Poolers) == 0 {
		for _, i := range e.Instances {
			more, open = more+max(0, i.MaxConns-i.Conns.Open), open+i.Conns.Open+i.Conns.Control+i.Conns.Hijacked
		}
	}
	return more, open
}

func (e *exam) overPlan() *finding {
	f := &finding{
		Kind: overPlan, Severity: warning, Summary: "There are more connections than the plan allows.",
		Next: "Find the client that the plan lacks or that outgrew it. Shrink its pool or stop it, or correct the plan and check it with poolgate plan.",
	}
	s := e.Server
	if e.plan == nil {
		// Instances with more connections than the server has are behind a pooler.
		if more, open := e.unopened(); s != nil && more > 0 && open <= s.Connections+1 && s.Connections+more > s.Slots() {
			f.Summary, f.Next = "The pools may open more connections than the server takes.", "Size them with poolgate plan, or let them share a fleet budget."
			f.because("%d are open, and the pools may add %d; the server takes %d.", s.Connections, more, s.Slots())
			return f
		}
		return nil
	}
	limit := planned(e.plan)
	if s != nil && s.Connections > limit.Needed {
		f.backends, f.weight = s.Backends, float64(s.Connections-limit.Needed)
		f.because("%d are open; the plan has %d at the peak of a rollout.", s.Connections, limit.Needed)
		f.showSources(s.Backends, "are")
	}
	instances, pool := 0, 0
	for _, service := range e.plan.Services {
		instances, pool = instances+service.PeakInstances, max(pool, service.Pool)
	}
	if len(e.Instances) > instances {
		f.because("%d instances answered; the plan has at most %d.", len(e.Instances), instances)
	}
	if i := slices.IndexFunc(e.Instances, func(i *inspect.Instance) bool { return i.MaxConns > pool }); i >= 0 {
		f.because("%s has a pool of %d; the plan's largest is %d.", e.Instances[i].Name(), e.Instances[i].MaxConns, pool)
	}
	if limit.Needed > limit.Available {
		if len(f.Evidence) == 0 {
			f.Summary, f.Next = "The plan needs more connections than the server takes.", "poolgate plan proposes sizes that fit."
		}
		f.because("The plan needs %d, of %d (%s).", limit.Needed, limit.Available, limit.Why)
	}
	if len(f.Evidence) == 0 {
		return nil
	}
	return f
}

// severityOf grades an instance's diagnosis. A lost store that harms nothing yet will under more load.
func severityOf(d diagnosis.Diagnosis) severity {
	switch {
	case d.Level == diagnosis.Trouble:
		return critical
	case d.Kind == diagnosis.FleetStore:
		return warning
	}
	return notice
}

// troubledInstances passes on the instances' own diagnoses, one finding for each
// cause. Leaks have a finding of their own, which lists all of them.
func (e *exam) troubledInstances() (found []*finding) {
	troubled := slices.DeleteFunc(slices.Clone(e.Instances), func(i *inspect.Instance) bool {
		return slices.Contains([]diagnosis.Kind{diagnosis.None, diagnosis.Operator, diagnosis.Leak}, i.Bottleneck.Kind)
	})
	for _, g := range groupBy(troubled, func(i *inspect.Instance) string {
		return fmt.Sprint(i.Bottleneck.Level, " ", i.Bottleneck.Kind, " ", i.Bottleneck.Operation)
	}) {
		d, names, instances := g.items[0].Bottleneck, map[string]bool{}, inspect.Count(len(g.items), "instance")
		f := &finding{
			Kind: instanceTrouble, Severity: severityOf(d), Summary: "Calls wait or fail on " + instances + ".",
			Next: cmp.Or(d.Next, "See poolgate ctl status."), diagnosis: &d,
		}
		switch {
		case d.Kind == diagnosis.FleetStore:
			f.Summary = "The fleet's store is lost to " + instances + "."
		case d.Operation != "":
			f.Kind, f.Summary = slowOperation, "A slow operation: "+d.Operation
		}
		waiting, refused := 0, 0.0
		for n, i := range g.items {
			names[i.Name()], waiting, refused = true, waiting+i.Waiting, refused+i.Recent.Refused.Sum()
			if n < examples {
				f.because("%s: %s", i.Name(), i.Bottleneck.Sentence)
			}
		}
		if at := slices.IndexFunc(g.items[0].Operations, func(op adminapi.Operation) bool { return op.Name == d.Operation }); at >= 0 {
			f.because("Its call site is %s.", g.items[0].Operations[at].Site)
		}
		f.weight = float64(waiting) + refused
		f.shortage = fmt.Sprintf("%s, where %d calls wait and %s a second are refused", instances, waiting, inspect.Rate(refused))
		if d.Operation != "" {
			f.shortage = fmt.Sprintf("%q on %s", d.Operation, f.shortage)
		}
		f.backends = e.where(func(b *inspect.Backend) bool {
			return b.Holder != nil && names[b.Holder.Instance] && (d.Operation == "" || b.Holder.Operation == d.Operation)
		})
		found = append(found, f)
	}
	return found
}
