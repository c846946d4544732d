// Package metrics reads a gate as named samples, and knows no metrics system: use
// it to write an exporter. contrib/prometheus and contrib/otel are two such
// exporters. Samples come from a snapshot when they are asked for, so they add
// nothing to a call.
package metrics

import "slices"

// Kind is a kind of metric.
type Kind int

// The kinds. Counters and histograms are cumulative.
const (
	Gauge Kind = iota
	Counter
	Histogram
)

// Family describes a metric. All readers share it, so do not change it.
type Family struct {
	// Name has no prefix, unit or suffix.
	Name string
	Kind Kind
	// Seconds says that the values are times. Otherwise they have no unit.
	Seconds bool
	Help    string
	Labels  []string
}

// Families returns every metric that a [Reader] can give.
func Families() []*Family { return slices.Clone(families) }

var families []*Family

func family(name string, kind Kind, help string, labels ...string) *Family {
	f := &Family{Name: name, Kind: kind, Help: help, Labels: labels}
	families = append(families, f)
	return f
}

func seconds(name string, kind Kind, help string, labels ...string) *Family {
	f := family(name, kind, help, labels...)
	f.Seconds = true
	return f
}

var (
	maxConns     = family("max_conns", Gauge, "The cap on connections, after any fleet share.")
	limit        = family("limit", Gauge, "Leases that the gate now allows.")
	demand       = family("demand", Gauge, "Connections that the work now arriving would keep busy.")
	recommended  = family("recommended_conns", Gauge, "Pool size at which that work would rarely wait.")
	mode         = family("mode", Gauge, "1 for the mode in force.", "mode")
	draining     = family("draining", Gauge, "1 while new work is refused for a drain.")
	breakerState = family("breaker_state", Gauge, "1 for the circuit breaker's state.", "state")
	connections  = family("conns", Gauge, "Real connections.", "state")
	dials        = family("dials", Counter, "Attempts to open a connection.")
	dialErrors   = family("dial_errors", Counter, "Attempts to open a connection that failed.")
	closed       = family("conns_closed", Counter, "Connections closed.", "reason")
	leaks        = family("leaks", Gauge, "Leases that look leaked.")
	unmatched    = family("unmatched_rules", Gauge, "Entries of the config's operations and callers that have matched no call.")
	oldestLease  = seconds("oldest_lease", Gauge, "Age of the oldest lease.")

	diagnosed = family("diagnosis", Gauge, "1 for the present diagnosis.", "level", "kind", "operation")
	trouble   = family("trouble", Gauge, "1 while the diagnosis is trouble, other than a drain.")
	storeLost = family("fleet_store_lost", Gauge, "1 while the fleet's store is lost and the share has run out.")

	running     = family("running", Gauge, "Leases held.", "class")
	waiting     = family("waiting", Gauge, "Callers in the queue.", "class")
	paused      = family("paused", Gauge, "1 while the class is paused.", "class")
	shedding    = family("shedding", Gauge, "1 while lasting overload keeps the class's queue short.", "class")
	admitted    = family("admitted", Counter, "Calls that got a connection.", "class")
	refused     = family("refused", Counter, "Calls that got no connection.", "class", "reason")
	wouldRefuse = family("would_refuse", Counter, "Calls that observe mode let through and enforce mode would have refused.", "class", "reason")
	abandoned   = family("abandoned", Counter, "Leases whose work was cut short.", "class")
	rolledBack  = family("rolled_back", Counter, "Leases with a transaction that did not commit.", "class")
	repeats     = family("repeats", Counter, "Finished and refused calls of requests that were a retry or a hedge.", "class")
	refusedWait = seconds("refused_wait", Counter, "Time waited by calls that got no connection.", "class")
	waitTime    = seconds("wait", Histogram, "Wait for a connection, of finished leases.", "class")
	holdTime    = seconds("hold", Histogram, "Time that a connection was held.", "class")
	sqlTime     = seconds("sql", Histogram, "Part of a hold spent waiting for the server.", "class")

	opRunning  = family("operation_running", Gauge, "Leases held.", "operation")
	opAdmitted = family("operation_admitted", Counter, "Calls that got a connection.", "operation")
	opRefused  = family("operation_refused", Counter, "Calls that got no connection.", "operation")
	opHold     = seconds("operation_hold", Counter, "Time that connections were held.", "operation")
	opSQL      = seconds("operation_sql", Counter, "Part of the holds spent waiting for the server.", "operation")

	phase         = family("phase", Gauge, "1 for the phase in force.", "phase")
	phaseMessages = family("phase_messages", Counter, "Phase messages, by what became of them.", "result")
	overrides     = family("overrides", Gauge, "Overrides in force.", "kind")
	configVersion = family("config_version", Gauge, "1 for the version in force or on trial.", "version")
	configRefused = family("config_file_refused", Gauge, "1 while the config file as it stands is refused.")
)

// Bounds returns upper bounds, in seconds, for the buckets of a histogram.
func Bounds() []float64 {
	return []float64{0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30}
}
