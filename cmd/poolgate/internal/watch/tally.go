package watch

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"
)

// tally turns events and samples into reports. It does no I/O.
type tally struct {
	config  Config
	expires time.Time
	since   time.Time
	last    sample
	rows    map[rowKey]*openRow
}

type rowKey struct {
	pid  uint32
	name string
	to   endpoint
}

type openRow struct {
	Row
	latencies []time.Duration
}

func newTally(c Config, began time.Time, first sample) *tally {
	// These began at zero, and what they counted before the first sample belongs in a report.
	first.lost, first.fuseRefused = 0, 0
	t := &tally{config: c, since: began, last: first, rows: map[rowKey]*openRow{}}
	if c.Fuse != nil {
		t.expires = time.Now().Add(c.Fuse.For)
	}
	return t
}

func (t *tally) row(f flow) *openRow {
	key := rowKey{f.PID, f.name(), f.To}
	if t.config.ByName {
		key.pid = 0
	}
	r := t.rows[key]
	if r == nil {
		r = &openRow{Row: Row{PID: key.pid, Process: key.name, Destination: f.To.addrPort()}}
		t.rows[key] = r
	}
	return r
}

func (t *tally) add(e event) {
	r := t.row(e.Flow)
	switch e.Kind {
	case started:
		r.Connects++
	case connected:
		r.Connected++
		if e.Elapsed > 0 {
			r.latencies = append(r.latencies, e.Elapsed)
		}
	case failed:
		r.countFailure(syscall.Errno(e.Errno))
	case noPort:
		r.Failures.NoLocalPort++
	case aborted:
		r.countAbort(syscall.Errno(e.Errno))
		fallthrough
	case closed:
		r.Closed++
		if e.Elapsed > 0 && e.Elapsed < t.config.Short {
			r.ShortLived++
		}
	case fused:
		r.FuseRefused++
	}
}

func (r *Row) countFailure(errno syscall.Errno) {
	switch errno {
	case 0:
		r.Failures.Abandoned++
	case syscall.ECONNREFUSED, syscall.ECONNRESET:
		r.Failures.Refused++
	case syscall.ETIMEDOUT:
		r.Failures.TimedOut++
	default:
		r.Failures.Unreachable++
	}
}

func (r *Row) countAbort(errno syscall.Errno) {
	switch errno {
	case 0, syscall.ECONNABORTED:
		r.ResetsSent++
	case syscall.ECONNRESET, syscall.EPIPE:
		r.ResetsReceived++
	default:
		// A timeout carries the last ICMP error, if there was one.
		r.TimedOut++
	}
}

// report ends the interval.
func (t *tally) report(now time.Time, s sample) Report {
	r := Report{
		Version:         1,
		Time:            now,
		Seconds:         now.Sub(t.since).Seconds(),
		ListenOverflows: s.overflows - t.last.overflows,
		Listeners:       t.listeners(s),
		Unseen:          t.unseen(s),
	}
	t.addHeld(s.held)
	r.Rows = t.finishRows(r.Seconds)
	r.Ports = t.ports(s, r.Rows)
	if t.config.Fuse != nil {
		r.Fuse = &FuseStatus{Open: s.fuseOpen, Refused: s.fuseRefused - t.last.fuseRefused, Expires: t.expires}
	}
	t.since, t.last, t.rows = now, s, map[rowKey]*openRow{}
	return r
}

func (t *tally) addHeld(all []held) {
	// After a fork or a dup, several descriptors share a connection.
	seen := make(map[uint64]bool, len(all))
	for _, h := range all {
		if seen[h.Inode] {
			continue
		}
		seen[h.Inode] = true
		r := t.row(h.Flow)
		r.BlockedSends += int(h.Blocked)
		switch h.State {
		case stateEstablished:
			r.Open++
		case stateSynSent:
			r.Connecting++
		case stateCloseWait:
			r.ClosedByPeer++
		}
	}
}

func (t *tally) finishRows(seconds float64) []Row {
	rows := make([]Row, 0, len(t.rows))
	for _, r := range t.rows {
		r.ConnectsPerSecond = float64(r.Connects) / seconds
		if n := len(r.latencies); n > 0 {
			slices.Sort(r.latencies)
			percentile := func(p int) float64 { return float64(r.latencies[(n*p+99)/100-1]) / float64(time.Millisecond) }
			r.Latency = &Latency{P50: percentile(50), P99: percentile(99), Max: percentile(100)}
		}
		rows = append(rows, r.Row)
	}
	slices.SortFunc(rows, func(a, b Row) int {
		return cmp.Or(
			cmp.Compare(b.Connects+b.FuseRefused, a.Connects+a.FuseRefused),
			cmp.Compare(b.BlockedSends, a.BlockedSends),
			cmp.Compare(b.Open, a.Open),
			cmp.Compare(a.Process, b.Process),
			cmp.Compare(a.PID, b.PID),
			a.Destination.Compare(b.Destination),
		)
	})
	return rows
}

func (t *tally) ports(s sample, rows []Row) []Ports {
	type pair struct {
		from netip.Addr
		to   netip.AddrPort
	}
	use := map[pair]Ports{}
	for _, b := range s.bound {
		if b.State == stateListen {
			continue
		}
		key := pair{b.From.addrPort().Addr(), b.To.addrPort()}
		p := use[key]
		p.Used++
		if b.State == stateTimeWait {
			p.TimeWait++
		}
		use[key] = p
	}
	active := map[netip.AddrPort]bool{}
	for _, r := range rows {
		active[r.Destination] = true
	}
	ports := []Ports{}
	for key, p := range use {
		// Without a filter, the far end of every accepted connection is in the list too.
		if len(t.config.To) > 0 || active[key.to] || p.Used > s.portRange/10 {
			p.Source, p.Destination, p.Range = key.from, key.to, s.portRange
			ports = append(ports, p)
		}
	}
	slices.SortFunc(ports, func(a, b Ports) int {
		return cmp.Or(cmp.Compare(b.Used, a.Used), a.Destination.Compare(b.Destination), a.Source.Compare(b.Source))
	})
	return ports
}

func (t *tally) listeners(s sample) []Listener {
	before := listenersOf(t.last)
	listeners := []Listener{}
	for address, l := range listenersOf(s) {
		// A lower count is that of a new socket.
		if earlier := before[address].Drops; earlier <= l.Drops {
			l.Drops -= earlier
		}
		if len(t.config.To) > 0 || l.Queued > 0 || l.Drops > 0 {
			listeners = append(listeners, l)
		}
	}
	slices.SortFunc(listeners, func(a, b Listener) int {
		return cmp.Or(cmp.Compare(b.Drops, a.Drops), a.Address.Compare(b.Address))
	})
	return listeners
}

func listenersOf(s sample) map[netip.AddrPort]Listener {
	all := map[netip.AddrPort]Listener{}
	for _, b := range s.bound {
		if b.State == stateListen {
			address := b.From.addrPort()
			l := all[address]
			all[address] = Listener{address, l.Queued + b.Queued, l.Backlog + b.Backlog, l.Drops + b.Drops}
		}
	}
	return all
}

func (t *tally) unseen(s sample) []string {
	notes := []string{}
	if s.cgroupGone {
		notes = append(notes, "new processes: the cgroup was removed, as at a restart, so nothing there is watched or refused; start the command again")
	}
	if n := s.lost - t.last.lost; n > 0 {
		notes = append(notes, fmt.Sprintf("up to %d events that the kernel could not record", n))
	}
	if slices.ContainsFunc(s.held, func(h held) bool { return h.Netns != s.netns }) {
		notes = append(notes, "the ports and listeners of other network namespaces; run under 'nsenter -n -t PID' for those")
	}
	if s.ownPIDs {
		notes = append(notes, "the open connections of processes outside this PID namespace; the PIDs shown are the host's")
	}
	return notes
}
