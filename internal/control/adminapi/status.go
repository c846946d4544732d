// Package adminapi has the JSON messages of the admin handler.
package adminapi

import (
	"math"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/diagnosis"
)

// Prefix is the path of the API beneath wherever the handler is mounted.
const Prefix = "/api/v1/"

// Header is in every reply of the handler, so that some other page's 200 or 404
// is not taken for an answer.
const Header = "Poolgate-Api"

// PoolPrefix follows Prefix in a call about one pool. The pool's name and a slash come next.
const PoolPrefix = "pools/"

// PoolsHeader has Status.Pools, with commas between them, in the answer to every call.
const PoolsHeader = "Poolgate-Pools"

// Seconds is a duration in JSON.
type Seconds float64

// SecondsOf converts d.
func SecondsOf(d time.Duration) Seconds { return Seconds(d.Seconds()) }

// Duration converts s, and stops at about a century rather than overflow.
func (s Seconds) Duration() time.Duration {
	return time.Duration(math.Round(float64(min(max(s, -3e9), 3e9)) * 1e9))
}

// String rounds s to about two digits, such as "1.4s" or "35ms".
func (s Seconds) String() string { return diagnosis.Round(s.Duration()) }

// Status is the reply to GET status.
type Status struct {
	Instance string `json:"instance"`
	// Pool is the pool that this describes. Pools is all of the instance's, first
	// the one that a call is about unless it names another.
	Pool  string   `json:"pool"`
	Pools []string `json:"pools"`
	// Now is the instance's clock. Count down from it, not from your own.
	Now time.Time `json:"now"`
	// Started changes when the process restarts, and its totals with it.
	Started time.Time `json:"started"`
	// CanChange says whether the caller has full access, and User who the
	// authorizer took them for.
	CanChange bool   `json:"can_change"`
	User      string `json:"user,omitempty"`

	Bottleneck diagnosis.Diagnosis `json:"bottleneck"`

	Mode             poolgate.Mode `json:"mode"`
	MaxConns         int           `json:"max_conns"`
	Limit            int           `json:"limit"`
	Demand           float64       `json:"demand"`
	RecommendedConns int           `json:"recommended_conns"`
	Draining         bool          `json:"draining"`
	RetriesFrozen    bool          `json:"retries_frozen"`
	Conns            Conns         `json:"conns"`

	// Window is the time that every Recent covers, about five seconds.
	Window Seconds `json:"window_seconds"`
	Usage
	// WaitBuckets counts finished leases that waited at most each of WaitBounds,
	// and lastly all of them.
	WaitBuckets []uint64 `json:"wait_buckets"`

	// Classes is by priority, highest first.
	Classes []Class `json:"classes"`
	// Operations is the 50 that now ask most of the pool.
	Operations []Operation `json:"operations"`
	// Holders is leaks and then the rest, oldest first, and at most 200. Leaks
	// counts them all.
	Holders []Holder `json:"holders"`
	Leaks   int      `json:"leaks"`

	Config config.Status `json:"config"`
	// Unmatched is the rules that have matched no call.
	Unmatched []poolgate.Rule `json:"unmatched_rules"`
	// Fleet is nil outside a fleet.
	Fleet *config.FleetStatus `json:"fleet,omitempty"`
}

// WaitBounds are the upper bounds of Status.WaitBuckets: from a millisecond to
// over a minute, three to each doubling.
var WaitBounds = func() (bounds [50]time.Duration) {
	for i := range bounds {
		bounds[i] = time.Duration(float64(time.Millisecond) * math.Exp2(float64(i)/3))
	}
	return bounds
}()

// Usage is what some part of the work asks of the gate.
type Usage struct {
	Running int    `json:"running"`
	Waiting int    `json:"waiting"`
	Total   Total  `json:"total"`
	Recent  Recent `json:"recent"`
}

// Total counts from the gate's start.
type Total struct {
	Admitted uint64 `json:"admitted"`
	// Finished counts leases released, Abandoned and RolledBack among them.
	Finished   uint64 `json:"finished"`
	Abandoned  uint64 `json:"abandoned"`
	RolledBack uint64 `json:"rolled_back"`
	Repeats    uint64 `json:"repeats"`
	// Refused includes callers whose context ended while they waited, as "expired".
	Refused     Counts[uint64] `json:"refused"`
	WouldRefuse Counts[uint64] `json:"would_refuse"`
}

// Counts is a figure for each reason that has one.
type Counts[N uint64 | float64] map[poolgate.Reason]N

// Sum adds up all the reasons.
func (c Counts[N]) Sum() (sum N) {
	for _, n := range c {
		sum += n
	}
	return sum
}

// Top returns the reason with the highest figure.
func (c Counts[N]) Top() (top poolgate.Reason) {
	for reason, n := range c {
		if top == "" || n > c[top] || n == c[top] && reason < top {
			top = reason
		}
	}
	return top
}

// Recent covers Status.Window. Its counts are per second.
type Recent struct {
	Admitted float64 `json:"admitted"`
	// Goodput is leases whose work was not cut short and did not time out.
	Goodput     float64         `json:"goodput"`
	Abandoned   float64         `json:"abandoned"`
	RolledBack  float64         `json:"rolled_back"`
	Repeats     float64         `json:"repeats"`
	Refused     Counts[float64] `json:"refused"`
	WouldRefuse Counts[float64] `json:"would_refuse"`
	// Busy is the mean number of connections held by leases that finished.
	Busy float64 `json:"busy"`
	Wait Times   `json:"wait"`
	Hold Times   `json:"hold"`
	SQL  Times   `json:"sql"`
}

// Times describes finished leases. An operation has only the mean.
type Times struct {
	Mean Seconds `json:"mean_seconds"`
	P50  Seconds `json:"p50_seconds,omitempty"`
	P99  Seconds `json:"p99_seconds,omitempty"`
}

// Class is one class, with its limits as configured.
type Class struct {
	Name     poolgate.Class `json:"name"`
	Priority int            `json:"priority"`
	Reserve  int            `json:"reserve"`
	MaxConns int            `json:"max_conns"`
	Paused   bool           `json:"paused"`
	Shedding bool           `json:"shedding"`
	Usage
}

// Operation is one operation within one class.
type Operation struct {
	Name     string         `json:"name"`
	Class    poolgate.Class `json:"class"`
	Site     string         `json:"site"`
	MaxConns int            `json:"max_conns"`
	Blocked  bool           `json:"blocked"`
	// MaxWait and MaxStatement are its own limits, if it has any.
	MaxWait      Seconds `json:"max_wait_seconds,omitempty"`
	MaxStatement Seconds `json:"max_statement_seconds,omitempty"`
	Usage
}

// Holder is a live lease.
type Holder struct {
	Site      string              `json:"site"`
	Operation string              `json:"operation"`
	Class     poolgate.Class      `json:"class"`
	Tenant    string              `json:"tenant,omitempty"`
	Labels    map[string]string   `json:"labels,omitempty"`
	State     poolgate.LeaseState `json:"state"`
	Age       Seconds             `json:"age_seconds"`
	Leaked    bool                `json:"leaked"`
	// Backend and ClientAddr are those of poolgate.Backend.
	Backend    uint64 `json:"backend,omitempty"`
	ClientAddr string `json:"client_addr,omitempty"`
	// The rest is set only for a stuck lease that the pool has asked the server about.
	Statement string   `json:"statement,omitempty"`
	Lock      string   `json:"lock,omitempty"`
	Blocker   *Blocker `json:"blocker,omitempty"`
	Unseen    string   `json:"unseen,omitempty"`
}

// Blocker is poolgate.Blocker.
type Blocker struct {
	ID          uint64  `json:"id"`
	User        string  `json:"user,omitempty"`
	Application string  `json:"application,omitempty"`
	State       string  `json:"state,omitempty"`
	TxAge       Seconds `json:"tx_age_seconds,omitempty"`
	Operation   string  `json:"operation,omitempty"`
	Site        string  `json:"site,omitempty"`
}

// Conns is poolgate.ConnStats.
type Conns struct {
	Open          int                   `json:"open"`
	Idle          int                   `json:"idle"`
	Connecting    int                   `json:"connecting"`
	Stopping      int                   `json:"stopping"`
	Control       int                   `json:"control"`
	Hijacked      int                   `json:"hijacked"`
	WrittenOff    int                   `json:"written_off"`
	Dials         uint64                `json:"dials"`
	DialErrors    uint64                `json:"dial_errors"`
	Breaker       poolgate.BreakerState `json:"breaker"`
	LastDialError string                `json:"last_dial_error,omitempty"`
}

// Point is one second of the reply to GET history, which covers five minutes.
type Point struct {
	Time    time.Time       `json:"time"`
	Goodput float64         `json:"goodput"`
	Refused Counts[float64] `json:"refused"`
	// WouldRefuse is per second, as are Goodput and Refused.
	WouldRefuse float64 `json:"would_refuse"`
	Wait        Times   `json:"wait"`
	Hold        Times   `json:"hold"`
	Running     int     `json:"running"`
	Waiting     int     `json:"waiting"`
	Limit       int     `json:"limit"`
}

// Report is the reply to GET report: what observe mode would have refused
// since the gate started.
type Report struct {
	Mode        poolgate.Mode  `json:"mode"`
	Admitted    uint64         `json:"admitted"`
	WouldRefuse Counts[uint64] `json:"would_refuse"`
	// Operations is those with any such call, most first.
	Operations []ReportLine `json:"operations"`
}

// ReportLine is one operation of a Report.
type ReportLine struct {
	Name        string         `json:"name"`
	Class       poolgate.Class `json:"class"`
	Admitted    uint64         `json:"admitted"`
	WouldRefuse Counts[uint64] `json:"would_refuse"`
	// Failed counts its calls that expired in the queue or were cut short all the same.
	Failed uint64 `json:"failed"`
}

// Config is the reply to GET config.
type Config struct {
	Version string `json:"version"`
	Text    string `json:"text"`
	// Settings is the policy in force, whichever version was asked for.
	Settings []config.Setting `json:"settings"`
}
