package watch_test

import (
	"bufio"
	"encoding/json"
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/watch"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

func inBothFamilies(t *testing.T, test func(t *testing.T, to netip.AddrPort)) {
	needRoot(t)
	for _, host := range []string{"127.0.0.1", "::1"} {
		t.Run(host, func(t *testing.T) {
			t.Parallel()
			test(t, serve(t, host))
		})
	}
}

func TestConnectsAreCountedExactly(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, to netip.AddrPort) {
		group := newCgroup(t, "")
		c, outsider := newClient(t, newCgroup(t, group)), newClient(t, newCgroup(t, ""))
		c.expect("open", 3, to, outcome{ok: 3})
		w := start(t, watch.Config{Cgroup: group}, to)

		c.expect("open", 7, to, outcome{ok: 7})
		c.expect("churn", 300, to, outcome{ok: 300})
		c.expect("open", 5, serve(t, "127.0.0.1"), outcome{ok: 5})
		outsider.expect("open", 4, to, outcome{ok: 4})

		report := now(t, w)
		r := onlyRow(t, report)
		if r.Latency == nil || r.Latency.P50 <= 0 || r.Latency.Max > report.Seconds*1000 {
			t.Errorf("latency %+v in %v s", r.Latency, report.Seconds)
		}
		name := strings.TrimSpace(string(must(os.ReadFile("/proc/self/comm"))(t)))
		want := watch.Row{
			PID: c.pid, Process: name, Destination: to, Open: 10, Connects: 307, Connected: 307, Closed: 300, ShortLived: 300,
			ConnectsPerSecond: 307 / report.Seconds, Latency: r.Latency,
		}
		if len(report.Unseen) > 0 {
			t.Log("unseen:", report.Unseen)
			want.PID = r.PID // in a PID namespace, it is the host's
		}
		if r != want {
			t.Errorf("got  %+v\nwant %+v", r, want)
		}
		// The outsider takes ports too. Loopback may reuse those in TIME_WAIT.
		testdb.Eventually(t, "14 live ports, and others in TIME_WAIT", func() bool {
			p := now(t, w).Ports
			return len(p) == 1 && p[0].Used-p[0].TimeWait == 14 && p[0].TimeWait > 0 && p[0].Range > p[0].Used
		})
	})
}

func TestResetsAndHangUpsOfOlderConnectionsAreSeen(t *testing.T) {
	needRoot(t)
	to, group := serve(t, "127.0.0.1"), newCgroup(t, "")
	c := newClient(t, group)
	c.expect("open", 6, to, outcome{ok: 6})
	w := start(t, watch.Config{Cgroup: group}, to)
	c.expect("reset", 3, to, outcome{failed: 3})
	c.expect("hangup", 2, to, outcome{failed: 2})
	if r := onlyRow(t, now(t, w)); r.ResetsReceived != 3 || r.ClosedByPeer != 2 || r.Open != 1 || r.ShortLived != 0 || r.Connects != 0 {
		t.Errorf("got %+v", r)
	}
}

func TestFailuresAreToldApart(t *testing.T) {
	needRoot(t)
	listener, to := reserve(t)
	w := start(t, watch.Config{}, to)
	for range 4 {
		if _, err := net.Dial("tcp", to.String()); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatalf("Dial: %v", err)
		}
	}
	if r := onlyRow(t, now(t, w)); r.Connects != 4 || r.Failures != (watch.Failures{Refused: 4}) || r.ResetsReceived != 0 {
		t.Errorf("with no listener: %+v", r)
	}

	// A backlog of 1 takes two connections, and drops the handshakes of later ones.
	Must(t, syscall.Listen(listener, 1))
	for range 2 {
		c := must(net.Dial("tcp", to.String()))(t)
		defer c.Close()
	}
	testdb.Eventually(t, "a full queue", func() bool { return now(t, w).Listeners[0].Queued == 2 })
	if _, err := net.DialTimeout("tcp", to.String(), 500*time.Millisecond); !os.IsTimeout(err) {
		t.Fatalf("Dial: %v", err)
	}
	report := now(t, w)
	if r := onlyRow(t, report); r.Failures != (watch.Failures{Abandoned: 1}) || r.Open != 2 {
		t.Errorf("with a full queue: %+v", r)
	}
	if l := report.Listeners[0]; l.Address != to || l.Backlog != 1 || l.Drops == 0 || report.ListenOverflows == 0 {
		t.Errorf("listener %+v, %d overflows", l, report.ListenOverflows)
	}
}

func TestRunningOutOfLocalPortsIsNamed(t *testing.T) {
	needRoot(t)
	to := serve(t, "127.0.0.1")
	w := start(t, watch.Config{}, to)
	// The only port that the socket may use is taken.
	const ipLocalPortRange = 51
	_, taken := reserve(t)
	fd, port := socket(t, syscall.AF_INET), int(taken.Port())
	if err := syscall.SetsockoptInt(fd, syscall.IPPROTO_IP, ipLocalPortRange, port<<16|port); err != nil {
		t.Skipf("IP_LOCAL_PORT_RANGE needs Linux 6.3: %v", err)
	}
	if err := syscall.Connect(fd, &syscall.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}); !errors.Is(err, syscall.EADDRNOTAVAIL) {
		t.Fatalf("Connect: %v", err)
	}
	if r := onlyRow(t, now(t, w)); r.Failures != (watch.Failures{NoLocalPort: 1}) {
		t.Errorf("got %+v", r)
	}
}

func TestBlockedSendIsSeenUntilItsConnectionIsReset(t *testing.T) {
	needRoot(t)
	listener, to := reserve(t)
	Must(t, syscall.Listen(listener, 8))
	w := start(t, watch.Config{}, to)
	idle := must(net.Dial("tcp", to.String()))(t)
	defer idle.Close()
	c := must(net.Dial("tcp", to.String()))(t).(*net.TCPConn)
	defer c.Close()
	if r := onlyRow(t, now(t, w)); r.BlockedSends != 0 {
		t.Errorf("before any send: %+v", r)
	}
	go func() { _, _ = c.Write(make([]byte, 32<<20)) }() // ends at Close
	testdb.Eventually(t, "the send to block", func() bool { return onlyRow(t, now(t, w)).BlockedSends == 1 })
	Must(t, errors.Join(c.SetLinger(0), c.Close()))
	sent := 0
	testdb.Eventually(t, "the reset to show", func() bool {
		r := onlyRow(t, now(t, w))
		sent += r.ResetsSent
		return sent == 1 && r.BlockedSends == 0 && r.Open == 1
	})
}

func TestPortAloneMatchesEitherKindOfSocket(t *testing.T) {
	needRoot(t)
	to := serve(t, "127.0.0.1")
	w := start(t, watch.Config{}, netip.AddrPortFrom(netip.Addr{}, to.Port()))
	Must(t, syscall.Connect(socket(t, syscall.AF_INET), &syscall.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}))
	Must(t, syscall.Connect(socket(t, syscall.AF_INET6), &syscall.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}))
	if r := onlyRow(t, now(t, w)); r.Destination != to || r.Connects != 2 || r.Open != 2 {
		t.Errorf("got %+v", r)
	}
}

func TestAcceptedConnectionsAreNotRows(t *testing.T) {
	needRoot(t)
	c := must(net.Dial("tcp", serve(t, "127.0.0.1").String()))(t)
	defer c.Close()
	must(c.Write([]byte("x")))(t)
	must(c.Read(make([]byte, 1)))(t)
	// To the server's socket, the client's port is the destination.
	w := start(t, watch.Config{}, netip.MustParseAddrPort(c.LocalAddr().String()))
	if rows := now(t, w).Rows; len(rows) != 0 {
		t.Errorf("got %+v", rows)
	}
}

func TestCommandsReportsAddUpToTheWhole(t *testing.T) {
	needRoot(t)
	to, group := serve(t, "127.0.0.1"), newCgroup(t, "")
	c := newClient(t, group)
	cmd := child(t, "command", "--dsn", "postgres://u:p@"+to.String()+"/db", "--cgroup", group, "--json", "--interval=100ms", "--for=1m")
	reports := json.NewDecoder(bufio.NewReader(must(cmd.StdoutPipe())(t)))
	launch(t, cmd)
	connects := 0
	read := func() watch.Report {
		var report watch.Report
		Must(t, reports.Decode(&report))
		for _, r := range report.Rows {
			connects += r.Connects
		}
		return report
	}
	for range 4 {
		read()
		c.expect("churn", 50, to, outcome{ok: 50})
	}
	for done := time.Now().Add(200 * time.Millisecond); read().Time.Before(done); {
	}
	Equal(t, "connects", connects, 200)
}

func TestWithoutPrivilegesItSaysWhatIsNeeded(t *testing.T) {
	t.Parallel()
	out, err := child(t, "unprivileged", "--to", serve(t, "127.0.0.1").String(), "--for=1ms").CombinedOutput()
	if err == nil || !strings.Contains(string(out), "sudo, or with the capabilities CAP_BPF") {
		t.Errorf("got %v: %s", err, out)
	}
}

func TestReplacedCgroupIsReported(t *testing.T) {
	needRoot(t)
	group := newCgroup(t, "")
	w := start(t, watch.Config{Cgroup: group}, serve(t, "127.0.0.1"))
	reported := func() bool { return strings.Contains(strings.Join(now(t, w).Unseen, "\n"), "cgroup was removed") }
	if reported() {
		t.Error("reported while the cgroup is there")
	}
	Must(t, errors.Join(os.Remove(group), os.Mkdir(group, 0o700)))
	if !reported() {
		t.Error("not reported")
	}
}

func TestDirectoryThatIsNoCgroupIsRefused(t *testing.T) {
	needRoot(t)
	_, err := watch.Start(watch.Config{To: []netip.AddrPort{serve(t, "127.0.0.1")}, Cgroup: t.TempDir()})
	Says(t, err, "is not a cgroup")
}
