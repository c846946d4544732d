package plan

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
)

// Report is the verdict on a plan. Its JSON is a stable format.
type Report struct {
	Version    int             `json:"version"`
	Fits       bool            `json:"fits"`
	Limits     []Limit         `json:"limits"`
	Services   []ServiceReport `json:"services"`
	Allowances int             `json:"allowances"`
	// Proposal is nil for a plan that fits, and for one that no sizes can save.
	Proposal *Proposal `json:"proposal,omitempty"`
	Warnings []string  `json:"warnings,omitempty"`
}

// Limit is one bound on connections, and what the plan needs of it.
type Limit struct {
	// Name is "fleet", "pooler" or "database".
	Name      string `json:"name"`
	Needed    int    `json:"needed"`
	Available int    `json:"available"`
	// Headroom is the part of Available that must stay free.
	Headroom int `json:"headroom"`
	// Why says where Available comes from.
	Why string `json:"why"`
}

// slack returns what a plan could add, which is negative if it needs too much.
func (l Limit) slack() int { return l.Available - l.Headroom - l.Needed }

// tighter returns the limit that binds first.
func tighter(a, b Limit) Limit {
	if b.slack() < a.slack() {
		return b
	}
	return a
}

// ServiceReport is one service's part in a plan.
type ServiceReport struct {
	Name          string `json:"name"`
	PeakInstances int    `json:"peak_instances"`
	Pool          int    `json:"pool"`
	Control       int    `json:"control"`
	Listeners     int    `json:"listeners"`
	// Connections is what the service can open if no fleet holds it back.
	Connections int `json:"connections"`
	// Sizing rests on the proposal, if there is one.
	Sizing
}

// Proposal holds changes that together make a plan fit.
type Proposal struct {
	// Pools has the services whose pool must shrink.
	Pools []ProposedPool `json:"pools,omitempty"`
	// PoolerServerConns is for each pooler instance, and zero for no change.
	PoolerServerConns int `json:"pooler_server_conns,omitempty"`
	// Fleet is a new budget for a plan that has one. For a plan that has none
	// it is an alternative to shrinking the pools that it would cover.
	Fleet *ProposedFleet `json:"fleet,omitempty"`
}

// ProposedPool is a pool size that fits.
type ProposedPool struct {
	Service string `json:"service"`
	Pool    int    `json:"pool"`
	// WithoutControl fits if no service has a control connection. It is zero
	// where that makes no difference.
	WithoutControl int `json:"without_control,omitempty"`
}

// ProposedFleet holds the values for a fleet.Config.
type ProposedFleet struct {
	Budget       int `json:"budget"`
	MaxInstances int `json:"max_instances"`
}

// Check judges a valid plan.
func Check(p Plan) Report {
	r := Report{Version: Version, Fits: p.fits(), Limits: p.limits(), Allowances: p.allowances()}
	final := p
	if !r.Fits {
		if fitted, ok := p.fitted(); ok {
			r.Proposal, final = p.propose(fitted), fitted
		}
	}
	for i, s := range p.Services {
		sizing := size(final.Services[i])
		r.Services = append(r.Services, ServiceReport{s.name(), s.peak(), s.Pool, s.control(), s.Listeners, s.conns(), sizing})
		r.Warnings = append(r.Warnings, sizing.warnings(final.Services[i])...)
	}
	r.Warnings = append(r.Warnings, final.sharedWarnings()...)
	if r.Fits && !p.withUsualSurge().fits() {
		r.Warnings = append(r.Warnings, "no surge is given, and a rollout that adds 25%, as Kubernetes does by default, would not fit; state the surge, even if it is 0")
	}
	return r
}

func (p Plan) withUsualSurge() Plan {
	p = p.clone()
	for i, s := range p.Services {
		if !s.Surge.stated {
			p.Services[i].Surge = Extra{n: 25, percent: true}
		}
	}
	return p
}

func (s Service) name() string { return cmp.Or(s.Name, "service") }

func (p Plan) allowances() int {
	return p.Allowances.Migrations + p.Allowances.Monitoring + p.Allowances.Failover
}

// total adds up a count over the services that are direct, or that are not.
func (p Plan) total(direct bool, count func(Service) int) int {
	n := 0
	for _, s := range p.Services {
		if s.Direct == direct {
			n += count(s)
		}
	}
	return n
}

// reserved is what a fleet sets aside whatever the demand, with that floor.
func (p Plan) reserved(floor int) int {
	return p.total(false, func(s Service) int { return s.peak() * (floor + 1 + s.Listeners) })
}

// leastBudget is the smallest that a fleet can have, since a default floor
// gives way down to 1.
func (p Plan) leastBudget() int {
	if p.Fleet == nil {
		return p.reserved(1)
	}
	return p.reserved(max(1, p.Fleet.Floor))
}

// floor is the one that the plan's fleet settles on. Unless it is stated, that is
// half of an even split, rounded up, or as much of that as fits.
func (p Plan) floor() int {
	budget, seats := p.Fleet.Budget, max(1, p.total(false, Service.peak))
	return cmp.Or(p.Fleet.Floor, max(1, min((budget+2*seats-1)/(2*seats), (budget-p.reserved(0))/seats)))
}

// headroom returns how much of a limit must stay free: for consoles, for the
// clients that the plan forgot, and for connections that are slow to close.
func (p Plan) headroom(available int) int {
	if !p.Headroom.stated {
		return Extra{n: 10, percent: true}.of(available)
	}
	return p.Headroom.of(available)
}

func (p Plan) limits() []Limit {
	var limits []Limit
	shared := p.total(false, Service.conns)
	if p.Fleet != nil {
		why := fmt.Sprintf("its budget, against floors of %d, control connections and listeners", p.floor())
		limits = append(limits, Limit{"fleet", p.reserved(p.floor()), p.Fleet.Budget, 0, why})
		shared = min(shared, p.Fleet.Budget)
	}
	shared += p.allowances()
	limit := func(name string, needed, available int, why string) Limit {
		return Limit{name, needed, available, p.headroom(available), why}
	}
	if pooler := p.Pooler; pooler != nil {
		instances := max(1, pooler.Instances)
		clients := limit("pooler", shared, instances*pooler.MaxClients, fmt.Sprintf("%d x %d clients", instances, pooler.MaxClients))
		if pooler.mode() == "session" {
			// The headroom of these is kept at the database.
			why := fmt.Sprintf("%d x %d server connections, in session mode", instances, pooler.ServerConns)
			clients = tighter(clients, Limit{"pooler", shared, instances * pooler.ServerConns, 0, why})
		}
		limits, shared = append(limits, clients), instances*pooler.ServerConns
	}
	db, ours := p.Database, shared+p.total(true, Service.conns)
	server := limit("database", ours+db.Direct, db.MaxConnections-db.Reserved, fmt.Sprintf("max_connections %d less %d reserved", db.MaxConnections, db.Reserved))
	// Other clients are taken to be other users.
	if db.UserLimit > 0 {
		server = tighter(server, limit("database", ours, db.UserLimit, "the user's or the database's own limit"))
	}
	return append(limits, server)
}

func (p Plan) fits() bool {
	return !slices.ContainsFunc(p.limits(), func(l Limit) bool { return l.slack() < 0 })
}

func (p Plan) slack(name string) int {
	limits := p.limits()
	return limits[slices.IndexFunc(limits, func(l Limit) bool { return l.Name == name })].slack()
}

// sharedLimit names the limit that the services which are not direct count against.
func (p Plan) sharedLimit() string {
	if p.Pooler != nil {
		return "pooler"
	}
	return "database"
}

func (p Plan) propose(fitted Plan) *Proposal {
	bare := p.clone()
	for i := range bare.Services {
		bare.Services[i].Control = new(false)
	}
	bare, _ = bare.fitted()

	proposal := &Proposal{}
	for i, s := range fitted.Services {
		if s.Pool == p.Services[i].Pool {
			continue
		}
		pool := ProposedPool{Service: s.name(), Pool: s.Pool}
		if p.Fleet == nil && bare.Services[i].Pool > s.Pool {
			pool.WithoutControl = bare.Services[i].Pool
		}
		proposal.Pools = append(proposal.Pools, pool)
	}
	if p.Pooler != nil && fitted.Pooler.ServerConns != p.Pooler.ServerConns {
		proposal.PoolerServerConns = fitted.Pooler.ServerConns
	}
	fleet := &ProposedFleet{MaxInstances: p.total(false, Service.peak)}
	switch shared := fitted.total(false, Service.conns); {
	case p.Fleet != nil && fitted.Fleet.Budget != p.Fleet.Budget:
		fleet.Budget, proposal.Fleet = fitted.Fleet.Budget, fleet
	case p.Fleet == nil && shared < p.total(false, Service.conns):
		if fleet.Budget = shared + fitted.slack(p.sharedLimit()); fleet.Budget >= p.leastBudget() {
			proposal.Fleet = fleet
		}
	}
	return proposal
}

func (p Plan) clone() Plan {
	p.Services = slices.Clone(p.Services)
	if p.Pooler != nil {
		p.Pooler = new(*p.Pooler)
	}
	if p.Fleet != nil {
		p.Fleet = new(*p.Fleet)
	}
	return p
}

// fitted shrinks what counts against the database, and then what counts against the pooler.
func (p Plan) fitted() (Plan, bool) {
	p = p.clone()
	var atServer, atPooler []setting
	shared := &atServer
	if p.Pooler != nil {
		atServer = append(atServer, setting{&p.Pooler.ServerConns, p.leastServerConns(), max(1, p.Pooler.Instances)})
		shared = &atPooler
	}
	if p.Fleet != nil {
		p.Fleet.Budget = max(p.Fleet.Budget, p.leastBudget())
		if !p.fits() {
			p.Fleet.Budget = max(p.leastBudget(), min(p.Fleet.Budget, p.total(false, Service.conns)))
		}
		*shared = append(*shared, setting{&p.Fleet.Budget, p.leastBudget(), 1})
	}
	for i := range p.Services {
		s := &p.Services[i]
		if pool := (setting{&s.Pool, 1, s.peak()}); s.Direct {
			atServer = append(atServer, pool)
		} else if p.Fleet == nil {
			*shared = append(*shared, pool)
		}
	}
	shrink(atServer, -p.slack("database"))
	if p.Pooler != nil {
		shrink(atPooler, -p.slack("pooler"))
	}
	return p, p.fits()
}

// leastServerConns is how far the pooler's server connections can shrink. In
// session mode they must go round the smallest pools.
func (p Plan) leastServerConns() int {
	if p.Pooler.mode() != "session" {
		return 1
	}
	clients, instances := min(p.leastBudget(), p.total(false, Service.conns)), max(1, p.Pooler.Instances)
	if p.Fleet == nil {
		clients = p.total(false, func(s Service) int { return s.peak() * (1 + s.outside()) })
	}
	return min(max(1, (clients+p.allowances()+instances-1)/instances), p.Pooler.ServerConns)
}

// setting is a setting that a proposal may lower, and how many connections each
// unit of it costs.
type setting struct {
	value       *int
	least, cost int
}

// shrink saves excess connections if it can, lowering the settings in proportion.
func shrink(settings []setting, excess int) {
	if excess <= 0 {
		return
	}
	const whole = maxCount
	at := func(s setting, part int) int { return max(s.least, *s.value*part/whole) }
	saved := func(part int) int {
		n := 0
		for _, s := range settings {
			n += (*s.value - at(s, part)) * s.cost
		}
		return n
	}
	part := max(0, sort.Search(whole, func(part int) bool { return saved(part) < excess })-1)
	spare := max(0, saved(part)-excess)
	for _, s := range settings {
		// What rounding down has left over goes back to those who can use it.
		back := min(*s.value-at(s, part), spare/s.cost)
		*s.value, spare = at(s, part)+back, spare-back*s.cost
	}
}

// sharedWarnings compares the work of all services with what they share.
func (p Plan) sharedWarnings() []string {
	var busy float64
	for _, s := range p.Services {
		if !s.Direct {
			busy += s.expectedRate() * s.Hold.Seconds()
		}
	}
	var warnings []string
	if p.Pooler != nil {
		if conns := max(1, p.Pooler.Instances) * p.Pooler.ServerConns; busy >= float64(conns) {
			warnings = append(warnings, fmt.Sprintf("the rates keep %.0f connections busy, and the pooler has %d to the server", busy, conns))
		}
	}
	if p.Fleet != nil && busy > 0 {
		if conns := p.Fleet.Budget - p.total(false, func(s Service) int { return s.peak() * s.outside() }); busy >= float64(conns) {
			warnings = append(warnings, fmt.Sprintf("the rates keep %.0f connections busy, and the fleet's budget leaves %d for work", busy, max(0, conns)))
		}
	}
	return warnings
}
