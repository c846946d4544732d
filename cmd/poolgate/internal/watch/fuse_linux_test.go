package watch_test

import (
	"bufio"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/watch"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestFuseHoldsAStormAtItsCount(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, to netip.AddrPort) {
		group := newCgroup(t, "")
		c, outsider := newClient(t, newCgroup(t, group)), newClient(t, newCgroup(t, ""))
		c.expect("open", 4, to, outcome{ok: 4})
		outsider.expect("open", 3, to, outcome{ok: 3})
		w := start(t, watch.Config{Cgroup: group, Fuse: &watch.Fuse{MaxOpen: new(10), For: time.Minute}}, to)

		c.expect("open", 300, to, outcome{ok: 6, fused: 294})
		report := now(t, w)
		if r := onlyRow(t, report); r.Open != 10 || r.FuseRefused != 294 || report.Fuse.Open != 10 || report.Fuse.Refused != 294 {
			t.Errorf("got %+v and %+v", r, report.Fuse)
		}
		c.expect("echo", 10, to, outcome{ok: 10})
		outsider.expect("open", 20, to, outcome{ok: 20})
		c.expect("churn", 20, serve(t, to.Addr().String()), outcome{ok: 20})

		// However a connection ends, it gives back its place, once.
		c.expect("close", 2, to, outcome{ok: 2})
		c.expect("reset", 2, to, outcome{failed: 2})
		c.expect("hangup", 1, to, outcome{failed: 1})
		testdb.Eventually(t, "five free places", func() bool { return now(t, w).Fuse.Open == 5 })
		c.expect("open", 50, to, outcome{ok: 5, fused: 45})
		c.expect("close", 13, to, outcome{ok: 13})
		testdb.Eventually(t, "all places to be free", func() bool { return now(t, w).Fuse.Open == 0 })
	})
}

func TestFuseHoldsAStormAtItsRate(t *testing.T) {
	needRoot(t)
	to, group := serve(t, "127.0.0.1"), newCgroup(t, "")
	c := newClient(t, group)
	const rate = 20
	start(t, watch.Config{Cgroup: group, Fuse: &watch.Fuse{MaxRate: new(float64(rate)), For: time.Minute}}, to)
	began := time.Now()
	c.expect("churn", rate, to, outcome{ok: rate})
	admitted := rate
	testdb.Eventually(t, "the bucket to refill", func() bool {
		admitted += c.do("churn", 50, to).ok
		return admitted >= rate+10
	})
	if most := rate + rate*time.Since(began).Seconds(); float64(admitted) > most {
		t.Errorf("%d connects admitted, want at most %.1f", admitted, most)
	}
}

func TestFailedConnectsDoNotUseUpTheFuse(t *testing.T) {
	needRoot(t)
	_, to := reserve(t)
	group := newCgroup(t, "")
	c := newClient(t, group)
	start(t, watch.Config{Cgroup: group, Fuse: &watch.Fuse{MaxOpen: new(2), For: time.Minute}}, to)
	for range 10 {
		c.expect("open", 1, to, outcome{failed: 1})
	}
}

func TestKernelEndsTheFuseWithoutTheCommandsHelp(t *testing.T) {
	needRoot(t)
	to, group := serve(t, "127.0.0.1"), newCgroup(t, "")
	c := newClient(t, group)
	c.expect("open", 3, to, outcome{ok: 3})
	const life = 2 * time.Second
	began := time.Now()
	start(t, watch.Config{Cgroup: group, Fuse: &watch.Fuse{MaxOpen: new(0), For: life}}, to)
	c.expect("echo", 3, to, outcome{ok: 3})
	testdb.Eventually(t, "the fuse to expire", func() bool { return c.do("churn", 1, to).ok == 1 })
	if lasted := time.Since(began); lasted < life {
		t.Errorf("a connect passed after %v, want %v", lasted, life)
	}
}

func TestFuseGoesWithTheCommand(t *testing.T) {
	needRoot(t)
	to, group := serve(t, "127.0.0.1"), newCgroup(t, "")
	c := newClient(t, group)
	dir := must(os.Open(group))(t)
	defer dir.Close()
	attached := func() (n int) {
		for _, hook := range []ebpf.AttachType{ebpf.AttachCGroupInet4Connect, ebpf.AttachCGroupInet6Connect, ebpf.AttachCgroupInetSockRelease} {
			n += len(must(link.QueryPrograms(link.QueryOptions{Target: int(dir.Fd()), Attach: hook}))(t).Programs)
		}
		return n
	}
	fuse := []string{"--cgroup", group, "--to", to.String(), "--max-open=0"}

	cmd := child(t, "command", append(fuse, "--for=1h")...)
	messages := bufio.NewReader(must(cmd.StderrPipe())(t))
	launch(t, cmd)
	if line := must(messages.ReadString('\n'))(t); !strings.HasPrefix(line, "Watching") {
		t.Fatal(line)
	}
	c.expect("churn", 5, to, outcome{fused: 5})
	Equal(t, "programs attached", attached(), 3)
	Must(t, cmd.Process.Signal(syscall.SIGKILL))
	testdb.Eventually(t, "the killed command's programs to go", func() bool { return attached() == 0 })
	c.expect("churn", 5, to, outcome{ok: 5})

	out, err := child(t, "command", append(fuse, "--for=100ms")...).CombinedOutput()
	if err != nil || !strings.Contains(string(out), "The fuse is removed.") || attached() != 0 {
		t.Errorf("after the expiry: %v, %d programs attached: %s", err, attached(), out)
	}
}
