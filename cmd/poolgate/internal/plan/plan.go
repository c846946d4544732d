// Package plan checks on paper that the connections of some services fit a
// database, and sizes their pools.
package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// Version is that of the file format and of the report's JSON. A file that
// states none is of version 1, in this release and every later one.
const Version = 1

// Plan describes a database and all that connects to it.
type Plan struct {
	Version    int
	Database   Database
	Pooler     *Pooler
	Fleet      *Fleet
	Allowances Allowances
	// Headroom is what must stay free of the database's limit and of the
	// pooler's clients. It is a tenth of each unless it is stated.
	Headroom Extra
	Services []Service
}

// Database holds a server's limits.
type Database struct {
	MaxConnections int
	// Reserved is the part of MaxConnections that ordinary users cannot have.
	Reserved int
	// UserLimit caps the user's or the database's connections. Zero means none.
	UserLimit int
	// Direct counts other clients' connections, which bypass any pooler.
	Direct int
}

// Pooler is a PgBouncer or the like. Its counts are for each instance.
type Pooler struct {
	// Instances is 1 if zero.
	Instances   int
	MaxClients  int
	ServerConns int
	// Mode is "transaction" if empty. In "session" mode each client takes a
	// server connection.
	Mode string
}

// Fleet is a budget that all services share, but for those that are Direct.
type Fleet struct {
	Budget int
	// Floor is as in fleet.Config: zero means half of an even split.
	Floor int
}

// Allowances are connections set aside beside the services'.
type Allowances struct{ Migrations, Monitoring, Failover int }

// Service is a set of like instances.
type Service struct {
	Name      string
	Instances int
	// AutoscaleMax is the most instances that an autoscaler asks for.
	AutoscaleMax int
	// Surge is how many a rollout adds, and Terminating how many are still
	// shutting down meanwhile.
	Surge, Terminating Extra
	Pool               int
	// Control is false for a service without poolgate's control connection.
	Control   *bool
	Listeners int
	// Direct bypasses the pooler and the fleet.
	Direct bool

	// Hold is the mean time that a call keeps a connection, and Rate the calls
	// a second over all instances.
	Hold time.Duration
	Rate float64
	// Wait is the 99th percentile to aim for.
	Wait     time.Duration
	Deadline time.Duration
	// Attempts has the most attempts of each layer that retries.
	Attempts []int
	// RetryShare is the repeats to expect, on top of Rate.
	RetryShare Percent
	// Each of HealthProbers, or one if zero, checks each instance every HealthEvery.
	HealthEvery   time.Duration
	HealthProbers int
}

// Extra is a count, or a percentage of another count.
type Extra struct {
	n               int
	percent, stated bool
}

// UnmarshalText reads "2" or "25%".
func (e *Extra) UnmarshalText(text []byte) error {
	number, percent := strings.CutSuffix(strings.TrimSpace(string(text)), "%")
	var n int
	if strictyaml.Set(&n, nil, number) != nil || n < 0 || n > maxCount {
		return fmt.Errorf("is %.40q; want a count up to %d or a percentage, such as 2 or 25%%", text, maxCount)
	}
	*e = Extra{n, percent, true}
	return nil
}

// of rounds a percentage up, as Kubernetes does for a surge.
func (e Extra) of(whole int) int {
	if e.percent {
		return (whole*e.n + 99) / 100
	}
	return e.n
}

// Percent is a share in hundredths.
type Percent float64

// UnmarshalText reads "2.5%". A bare 0.5 could mean a half or a two-hundredth.
func (p *Percent) UnmarshalText(text []byte) error {
	number, marked := strings.CutSuffix(strings.TrimSpace(string(text)), "%")
	var f float64
	if strictyaml.Set(&f, nil, number) != nil || !marked && f != 0 || !(f >= 0 && f <= maxPercent) {
		return fmt.Errorf("is %.40q; want a percentage from 0%% to %d%%, such as 10%%", text, maxPercent)
	}
	*p = Percent(f)
	return nil
}

// New returns a plan with the defaults that a file or flags build on. Reserved
// is PostgreSQL's own default.
func New() Plan { return Plan{Version: Version, Database: Database{Reserved: 3}} }

// Parse reads a plan file. Pass the Errorf that it returns to [Plan.Validate],
// once any limits from elsewhere are filled in.
func Parse(name string, data []byte) (Plan, Errorf, error) {
	p := New()
	doc, err := strictyaml.Decode(name, data, &p)
	if err := cmp.Or(strictyaml.RefuseLater(name, p.Version, Version), err); err != nil {
		return p, nil, err
	}
	return p, doc.Errorf, nil
}

// Errorf describes a fault in the field at path, in the terms of wherever the
// plan came from.
type Errorf func(path []string, format string, args ...any) error

// These limits are far above any real system, and keep sums from overflowing.
const (
	maxCount    = 1_000_000
	maxPercent  = 1000
	maxServices = 1000
	maxName     = 100
	maxLayers   = 8
	maxAttempts = 100
	maxRate     = 1e9
	maxDuration = 24 * time.Hour
)

type validator struct {
	errorf Errorf
	errs   []error
}

// fail takes a path with dots between its parts.
func (v *validator) fail(path, format string, args ...any) {
	const most = 20
	if len(v.errs) < most {
		v.errs = append(v.errs, v.errorf(strings.Split(path, "."), format, args...))
	}
}

func (v *validator) count(path string, n, least int) {
	switch {
	case n == 0 && least > 0:
		v.fail(path, "is missing or 0; want %d or more", least)
	case n < least || n > maxCount:
		v.fail(path, "is %d; want %d to %d", n, least, maxCount)
	}
}

func (v *validator) duration(path string, d time.Duration) {
	if d != 0 && (d < time.Microsecond || d > maxDuration) {
		v.fail(path, "is %v; want 1µs to 24h", d)
	}
}

// Validate reports what is wrong with p, up to twenty faults.
func (p Plan) Validate(errorf Errorf) error {
	v := &validator{errorf: errorf}
	if p.Version != Version {
		v.fail("version", "is %d; want %d", p.Version, Version)
	}
	db := p.Database
	v.count("database.max_connections", db.MaxConnections, 1)
	v.count("database.reserved", db.Reserved, 0)
	v.count("database.user_limit", db.UserLimit, 0)
	v.count("database.direct", db.Direct, 0)
	if db.MaxConnections > 0 && db.Reserved >= db.MaxConnections {
		v.fail("database.reserved", "is %d; want less than max_connections, which is %d", db.Reserved, db.MaxConnections)
	}
	v.count("allowances.migrations", p.Allowances.Migrations, 0)
	v.count("allowances.monitoring", p.Allowances.Monitoring, 0)
	v.count("allowances.failover", p.Allowances.Failover, 0)
	if p.Headroom.percent && p.Headroom.n >= 100 {
		v.fail("headroom", "is %d%%; want less than 100%%", p.Headroom.n)
	}
	if pooler := p.Pooler; pooler != nil {
		v.count("pooler.instances", pooler.Instances, 0)
		v.count("pooler.max_clients", pooler.MaxClients, 1)
		v.count("pooler.server_conns", pooler.ServerConns, 1)
		if modes := []string{"transaction", "session", "statement"}; pooler.Mode != "" && !slices.Contains(modes, pooler.mode()) {
			v.fail("pooler.mode", "is %.40q; %s", pooler.Mode, strictyaml.Suggest(pooler.Mode, modes))
		}
	}
	if p.Fleet != nil {
		v.count("fleet.budget", p.Fleet.Budget, 1)
		v.count("fleet.floor", p.Fleet.Floor, 0)
	}
	if len(p.Services) == 0 || len(p.Services) > maxServices {
		v.fail("services", "has %d entries; want 1 to %d", len(p.Services), maxServices)
		return errors.Join(v.errs...)
	}
	named := map[string]bool{}
	for i, s := range p.Services {
		at := "services." + strconv.Itoa(i) + "."
		switch {
		case s.Name == "" && len(p.Services) > 1:
			v.fail(at+"name", "is missing; each of several services needs one")
		case len(s.Name) > maxName || strings.ContainsFunc(s.Name, func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Bidi_Control) }):
			v.fail(at+"name", "is %.40q; want printable text of up to %d bytes", s.Name, maxName)
		case named[s.Name]:
			v.fail(at+"name", "is %q, as is that of an earlier service", s.Name)
		}
		named[s.Name] = true
		if p.Fleet != nil && !s.Direct && s.control() == 0 {
			v.fail(at+"control", "is false, but a fleet needs the control connection; remove it, or add direct: true")
		}
		v.service(at, s)
	}
	return errors.Join(v.errs...)
}

func (v *validator) service(at string, s Service) {
	v.count(at+"instances", s.Instances, 1)
	v.count(at+"pool", s.Pool, 1)
	v.count(at+"listeners", s.Listeners, 0)
	v.count(at+"health_probers", s.HealthProbers, 0)
	if s.AutoscaleMax != 0 {
		v.count(at+"autoscale_max", s.AutoscaleMax, max(1, s.Instances))
	}
	for i, e := range []Extra{s.Surge, s.Terminating} {
		if e.percent && e.n > maxPercent {
			v.fail(at+[]string{"surge", "terminating"}[i], "is %d%%; want at most %d%%", e.n, maxPercent)
		}
	}
	v.duration(at+"hold", s.Hold)
	v.duration(at+"wait", s.Wait)
	v.duration(at+"deadline", s.Deadline)
	v.duration(at+"health_every", s.HealthEvery)
	switch {
	case !(s.Rate >= 0 && s.Rate <= maxRate):
		v.fail(at+"rate", "is %v; want 0 to %.0f calls a second", s.Rate, maxRate)
	case s.Instances > 0 && s.load() > maxLoad:
		v.fail(at+"rate", "times hold keeps %.0f connections busy in each instance; want at most %d", s.load(), maxLoad)
	}
	if s.Deadline > 0 && s.Wait >= s.Deadline {
		v.fail(at+"wait", "is %v; want less than the deadline, which is %v", s.Wait, s.Deadline)
	}
	if s.HealthProbers > 0 && s.HealthEvery == 0 {
		v.fail(at+"health_every", "is missing, though there are health probers")
	}
	if len(s.Attempts) > maxLayers || slices.ContainsFunc(s.Attempts, func(n int) bool { return n < 1 || n > maxAttempts }) {
		v.fail(at+"attempts", "is %v; want up to %d layers of 1 to %d attempts, the first one included", s.Attempts[:min(len(s.Attempts), maxLayers+1)], maxLayers, maxAttempts)
	} else if most := Percent(100 * (s.worstAttempts() - 1)); len(s.Attempts) > 0 && s.RetryShare > most {
		v.fail(at+"retry_share", "is %v%%; the attempts allow at most %v%%", s.RetryShare, most)
	}
}

func (p Pooler) mode() string { return strings.ToLower(strings.TrimSpace(p.Mode)) }

// scaled is the most instances outside a rollout.
func (s Service) scaled() int { return max(s.Instances, s.AutoscaleMax) }

// peak is the most instances at once.
func (s Service) peak() int {
	return s.scaled() + s.Surge.of(s.scaled()) + s.Terminating.of(s.scaled())
}

func (s Service) control() int {
	if s.Control != nil && !*s.Control {
		return 0
	}
	return 1
}

// outside is what one instance holds beside its pool.
func (s Service) outside() int { return s.control() + s.Listeners }

func (s Service) conns() int { return s.peak() * (s.Pool + s.outside()) }
