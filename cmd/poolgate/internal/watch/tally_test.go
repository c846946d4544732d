package watch

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func at(address string) endpoint {
	a := netip.MustParseAddrPort(address)
	return endpoint{a.Addr().As16(), uint32(a.Port())}
}

func TestRatesAndPercentilesCoverOneInterval(t *testing.T) {
	began := time.Now()
	tally := newTally(Config{Short: time.Second, ByName: true}, began, sample{})
	for i := range 200 {
		f := flow{To: at("127.0.0.1:5432"), PID: uint32(i + 1), Name: [16]byte{'p', 'h', 'p'}}
		tally.add(event{Flow: f, Kind: started})
		tally.add(event{Flow: f, Kind: connected, Elapsed: time.Duration(200-i) * time.Millisecond})
		// The first has no known age, and the next 99 are under a second old.
		tally.add(event{Flow: f, Kind: closed, Elapsed: time.Duration(i) * 10 * time.Millisecond})
	}
	rows := tally.report(began.Add(4*time.Second), sample{}).Rows
	if len(rows) != 1 {
		t.Fatalf("%d rows for one name", len(rows))
	}
	if r := rows[0]; r.Process != "php" || r.ConnectsPerSecond != 50 || r.ShortLived != 99 || *r.Latency != (Latency{100, 198, 200}) {
		t.Errorf("got %+v with %+v", r, r.Latency)
	}
	if rows := tally.report(began.Add(5*time.Second), sample{}).Rows; len(rows) != 0 {
		t.Errorf("the next interval has %+v", rows)
	}
}

func TestUnfilteredReportLeavesOutWhatIsIdleAndSaysWhatItMissed(t *testing.T) {
	db, local := at("127.0.0.1:5432"), at("127.0.0.1:40000")
	s := sample{
		portRange: 100, lost: 3, netns: 1,
		held: slices.Repeat([]held{{Flow: flow{To: db, PID: 1}, Inode: 9, Netns: 2, State: stateEstablished}}, 2),
		bound: []bound{
			{From: local, To: db, State: stateEstablished},
			{From: db, To: local, State: stateEstablished},
			{From: db, State: stateListen, Drops: 7},
			{From: at("[::]:22"), State: stateListen},
		},
	}
	first := sample{bound: []bound{{From: db, State: stateListen, Drops: 5}}}
	r := newTally(Config{}, time.Now(), first).report(time.Now().Add(time.Second), s)
	if len(r.Rows) != 1 || r.Rows[0].Open != 1 {
		t.Errorf("two descriptors of one connection gave %+v", r.Rows)
	}
	if len(r.Ports) != 1 || r.Ports[0].Destination != db.addrPort() {
		t.Errorf("ports: %+v", r.Ports)
	}
	if want := []Listener{{Address: db.addrPort(), Drops: 2}}; !slices.Equal(r.Listeners, want) {
		t.Errorf("listeners: %+v", r.Listeners)
	}
	if notes := strings.Join(r.Unseen, "\n"); !strings.Contains(notes, "3 events") || !strings.Contains(notes, "network namespaces") {
		t.Errorf("unseen: %s", notes)
	}
}

func TestFuseNeedsACgroup(t *testing.T) {
	c := Config{To: []netip.AddrPort{at("127.0.0.1:1").addrPort()}, Fuse: &Fuse{MaxOpen: new(1), For: time.Second}}
	Says(t, c.validate(), "--cgroup")
}

func TestConnectionStringGivesEveryHost(t *testing.T) {
	for dsn, want := range map[string]string{
		"postgres://u:p@127.0.0.1:5433,[::1]:5434/db": "[127.0.0.1:5433 [::1]:5434]",
		"host=/run/postgresql,0.0.0.0 port=6432":      "[127.0.0.1:6432]",
		"u:p@tcp(127.0.0.2)/db":                       "[127.0.0.2:3306]",
		"mysql://u:p@[::ffff:127.0.0.3]:3307/db":      "[127.0.0.3:3307]",
	} {
		if to, err := ResolveDSN(t.Context(), dsn); err != nil || fmt.Sprint(to) != want {
			t.Errorf("%s: got %v, %v; want %s", dsn, to, err, want)
		}
	}
}
