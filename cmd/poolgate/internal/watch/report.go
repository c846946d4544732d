package watch

import (
	"net/netip"
	"time"
)

// Report covers one interval. Each event is in exactly one report.
type Report struct {
	Version int       `json:"version"`
	Time    time.Time `json:"time"`
	Seconds float64   `json:"seconds"`
	// Rows has the busiest first.
	Rows      []Row      `json:"rows"`
	Ports     []Ports    `json:"ports"`
	Listeners []Listener `json:"listeners"`
	// ListenOverflows is for the whole network namespace, whatever the filters.
	ListenOverflows uint64      `json:"listen_overflows"`
	Fuse            *FuseStatus `json:"fuse,omitempty"`
	// Unseen says what the report may lack.
	Unseen []string `json:"unseen"`
}

// Row is one process's connections to one destination.
type Row struct {
	PID         uint32         `json:"pid,omitempty"`
	Process     string         `json:"process"`
	Destination netip.AddrPort `json:"destination"`

	// At the end of the interval.
	Open         int `json:"open"`
	Connecting   int `json:"connecting"`
	ClosedByPeer int `json:"closed_by_peer"`
	BlockedSends int `json:"blocked_sends"`

	// During the interval.
	Connects          int      `json:"connects"`
	ConnectsPerSecond float64  `json:"connects_per_second"`
	Connected         int      `json:"connected"`
	Latency           *Latency `json:"latency_ms,omitempty"`
	Failures          Failures `json:"failures"`
	Closed            int      `json:"closed"`
	ShortLived        int      `json:"short_lived"`
	ResetsReceived    int      `json:"resets_received"`
	ResetsSent        int      `json:"resets_sent"`
	TimedOut          int      `json:"timed_out"`
	FuseRefused       int      `json:"fuse_refused"`
}

// Latency is the time that TCP handshakes took, in milliseconds.
type Latency struct {
	P50 float64 `json:"p50"`
	P99 float64 `json:"p99"`
	Max float64 `json:"max"`
}

// Failures counts the connects that failed, by cause.
type Failures struct {
	Refused     int `json:"refused"`
	TimedOut    int `json:"timed_out"`
	Abandoned   int `json:"abandoned"`
	NoLocalPort int `json:"no_local_port"`
	Unreachable int `json:"unreachable"`
}

// Total adds up the causes.
func (f Failures) Total() int {
	return f.Refused + f.TimedOut + f.Abandoned + f.NoLocalPort + f.Unreachable
}

// Ports is the use of local ports between two addresses. Each such pair has
// the whole range to itself.
type Ports struct {
	Source      netip.Addr     `json:"source"`
	Destination netip.AddrPort `json:"destination"`
	Used        int            `json:"used"`
	TimeWait    int            `json:"time_wait"`
	Range       int            `json:"range"`
}

// Listener is the accept queue of the sockets that listen on one address.
type Listener struct {
	Address netip.AddrPort `json:"address"`
	Queued  uint32         `json:"queued"`
	Backlog uint32         `json:"backlog"`
	Drops   uint32         `json:"drops"`
}

// FuseStatus is the fuse's own count. Refused is exact even if events were lost.
type FuseStatus struct {
	Open    int64     `json:"open"`
	Refused uint64    `json:"refused"`
	Expires time.Time `json:"expires"`
}
