package fleet

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"time"

	"github.com/poolgate/poolgate/config"
)

// Config describes the budget and this instance's place in it. Instances may
// differ, as they do during a rollout: the smallest Budget and the largest
// MaxInstances among them apply.
type Config struct {
	// Budget is the most connections that all instances hold together, their
	// control connections included. It is required.
	Budget int
	// MaxInstances is the most instances, of all services, that run at once,
	// counting those that are starting or terminating. A floor and a control
	// connection are always reserved for each. It is required.
	MaxInstances int
	// Floor is the share that this instance has without asking anyone: when
	// it starts, and when it loses the store. Zero means 1 until the fleet gives
	// it a share, and from then on half of Budget divided by MaxInstances.
	Floor int

	// Service groups instances. Busy services divide the budget by Weight,
	// however many instances each has. Empty means "default".
	Service string
	// Weight is the service's weight. Zero means 1.
	Weight int
	// Instance is the name shown in the status. It need not be unique. Empty
	// means the host name and process id.
	Instance string

	// Name keeps apart the fleets in one store. Empty means "default".
	Name string
	// Store is where the instances meet. Nil means the table poolgate_fleet in
	// the gate's own database, reached over its control connection.
	Store Store
	// Manager, if set, obeys and publishes overrides through the store, and
	// shows the fleet in its status: on the admin page and in poolgate ctl.
	Manager *config.Manager
	// Lease is how long a share lasts unless renewed, and sets the pace of
	// everything else. Make it 30 times the store's latency or more. Zero means
	// 3 seconds, or 12 ms for each of MaxInstances if that is longer, which
	// bounds the load on the store.
	Lease time.Duration
	// NoLabels leaves the pool's sessions unmarked, for a proxy that pins a marked
	// one to its backend, as RDS Proxy does. The share of an instance that falls
	// silent is then lent again when its lease runs out, even if it still has the
	// connections. On MySQL, Conns.Multiplexed on the gate has the same effect.
	// ProxySQL, and servers that refuse GET_LOCK, need no setting.
	NoLabels bool
}

const (
	defaultLease     = 3 * time.Second
	leasePerInstance = 12 * time.Millisecond
	minLease         = 120 * time.Millisecond
	maxLease         = time.Hour
	maxInstances     = 10_000
	// Far above any real budget, and low enough that products cannot overflow.
	maxCount  = 1_000_000
	maxWeight = 1000
	maxName   = 200
)

var validName = regexp.MustCompile(`^[A-Za-z0-9_.-]{1,64}$`)

func (c Config) withDefaults() Config {
	c.Weight = cmp.Or(c.Weight, 1)
	c.Service = cmp.Or(c.Service, "default")
	c.Name = cmp.Or(c.Name, "default")
	c.Lease = cmp.Or(c.Lease, max(defaultLease, leasePerInstance*time.Duration(min(c.MaxInstances, maxInstances))))
	if c.Instance == "" {
		host, _ := os.Hostname() // the process id alone will do
		c.Instance = fmt.Sprintf("%.100s/%d", host, os.Getpid())
	}
	return c
}

// firstFloor is the floor that an instance starts and ends with.
func (c Config) firstFloor() int { return cmp.Or(c.Floor, 1) }

func (c Config) floorRule() floorRule {
	if c.Floor == 0 {
		return halfSplit
	}
	return fixedFloor
}

// Validate reports every bad value, each by the name of its field.
func (c Config) Validate() error {
	c = c.withDefaults()
	var errs []error
	fail := func(format string, args ...any) {
		errs = append(errs, fmt.Errorf("fleet: Config."+format, args...))
	}
	within := func(field string, n, most int) {
		if n < 1 || n > most {
			fail("%s is %d; want 1 to %d", field, n, most)
		}
	}
	within("Budget", c.Budget, maxCount)
	within("MaxInstances", c.MaxInstances, maxInstances)
	within("Floor", c.firstFloor(), maxCount)
	within("Weight", c.Weight, maxWeight)
	if reserved := int64(c.MaxInstances) * int64(c.firstFloor()+controlConns); len(errs) == 0 && reserved > int64(c.Budget) {
		fail("Budget is %d; want at least %d: MaxInstances (%d) times Floor (%d) and a control connection",
			c.Budget, reserved, c.MaxInstances, c.firstFloor())
	}
	if c.Lease < minLease || c.Lease > maxLease {
		fail("Lease is %v; want %v to %v", c.Lease, minLease, maxLease)
	}
	if !validName.MatchString(c.Name) {
		fail("Name is %.70q; want up to 64 letters, digits, '.', '_' and '-'", c.Name)
	}
	if len(c.Service) > maxName {
		fail("Service is %d bytes long; want at most %d", len(c.Service), maxName)
	}
	if len(c.Instance) > maxName {
		fail("Instance is %d bytes long; want at most %d", len(c.Instance), maxName)
	}
	return errors.Join(errs...)
}

// The pace of the protocol, as parts of a lease.
func tickOf(lease time.Duration) time.Duration  { return lease / 12 }
func renewOf(lease time.Duration) time.Duration { return lease / 6 }
func graceOf(lease time.Duration) time.Duration { return lease / 3 }

// outlast returns how long to wait on our clock until d has surely passed on
// another's. The eighth covers a difference in their rates, and what the other
// process had under way at the end of d.
func outlast(d time.Duration) time.Duration { return d + d/8 }
