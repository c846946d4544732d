package watch_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	command "github.com/poolgate/poolgate/cmd/poolgate/internal/command/watch"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/watch"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

// Every test filters on a port of its own, and sets a fuse only on a cgroup that it made.

const roleVariable = "POOLGATE_WATCH_TEST_ROLE"

func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "client":
		runClient()
	case "unprivileged":
		if os.Geteuid() == 0 {
			if err := syscall.Setuid(65534); err != nil {
				panic(err)
			}
		}
		fallthrough
	case "command":
		cmd := command.Command()
		cmd.SetArgs(os.Args[1:])
		if cmd.Execute() != nil {
			os.Exit(1)
		}
	default:
		m.Run()
	}
}

// outcome counts the results of a client's attempts.
type outcome struct{ ok, fused, failed int }

// runClient obeys lines of "VERB COUNT ADDRESS", and answers each with an outcome.
func runClient() {
	var mu sync.Mutex
	var conns []net.Conn
	attempt := func(verb, address string) error {
		if verb == "open" || verb == "churn" {
			c, err := net.Dial("tcp", address)
			if err != nil {
				return err
			}
			if verb == "churn" {
				return c.Close()
			}
			mu.Lock()
			defer mu.Unlock()
			conns = append(conns, c)
			return nil
		}
		mu.Lock()
		defer mu.Unlock()
		c := conns[0]
		conns = conns[1:]
		if verb == "close" {
			return c.Close()
		}
		conns = append(conns, c)
		if _, err := c.Write([]byte{verb[0]}); err != nil {
			return err
		}
		_, err := c.Read(make([]byte, 1))
		return err
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var verb, address string
		var n int
		if _, err := fmt.Sscan(lines.Text(), &verb, &n, &address); err != nil {
			panic(err)
		}
		results := make(chan error)
		for range n {
			go func() { results <- attempt(verb, address) }()
		}
		var o outcome
		for range n {
			switch err := <-results; {
			case err == nil:
				o.ok++
			case errors.Is(err, syscall.EPERM):
				o.fused++
			default:
				o.failed++
			}
		}
		fmt.Println(o.ok, o.fused, o.failed)
	}
}

func needRoot(t *testing.T) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("loading eBPF programs and making a cgroup need root")
	}
	t.Parallel()
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		Must(t, err)
		return value
	}
}

// newCgroup makes a cgroup below parent, or below the test's own if that is empty.
func newCgroup(t *testing.T, parent string) string {
	t.Helper()
	if parent == "" {
		_, own, _ := strings.Cut(string(must(os.ReadFile("/proc/self/cgroup"))(t)), "0::")
		parent = must(watch.CgroupMount())(t) + strings.TrimSpace(own)
	}
	dir := must(os.MkdirTemp(parent, "poolgate-test-"))(t)
	t.Cleanup(func() { testdb.Eventually(t, "the cgroup to be removed", func() bool { return os.Remove(dir) == nil }) })
	return dir
}

func child(t *testing.T, role string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), must(os.Executable())(t), args...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0")
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

func launch(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	Must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has killed it
}

type client struct {
	t   *testing.T
	pid uint32
	in  io.Writer
	out io.Reader
}

func newClient(t *testing.T, cgroup string) *client {
	t.Helper()
	dir := must(os.Open(cgroup))(t)
	defer dir.Close()
	cmd := child(t, "client")
	cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(dir.Fd())
	cmd.Stderr = os.Stderr
	c := &client{t: t, in: must(cmd.StdinPipe())(t), out: bufio.NewReader(must(cmd.StdoutPipe())(t))}
	launch(t, cmd)
	c.pid = uint32(cmd.Process.Pid)
	return c
}

// do makes n attempts at once.
func (c *client) do(verb string, n int, to netip.AddrPort) (o outcome) {
	c.t.Helper()
	must(fmt.Fprintln(c.in, verb, n, to))(c.t)
	must(fmt.Fscanln(c.out, &o.ok, &o.fused, &o.failed))(c.t)
	return o
}

func (c *client) expect(verb string, n int, to netip.AddrPort, want outcome) {
	c.t.Helper()
	if got := c.do(verb, n, to); got != want {
		c.t.Fatalf("%s %d: got %+v, want %+v", verb, n, got, want)
	}
}

// serve echoes each byte. It hangs up at an 'h', and resets at an 'r'.
func serve(t *testing.T, host string) netip.AddrPort {
	t.Helper()
	l, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil && host == "::1" {
		t.Skipf("no IPv6 loopback: %v", err)
	}
	Must(t, err)
	t.Cleanup(func() { l.Close() })
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go echo(c.(*net.TCPConn))
		}
	}()
	return netip.MustParseAddrPort(l.Addr().String())
}

func echo(c *net.TCPConn) {
	defer c.Close()
	for b := make([]byte, 1); ; {
		if _, err := c.Read(b); err != nil || b[0] == 'h' {
			return
		}
		if b[0] == 'r' {
			_ = c.SetLinger(0) // the test fails if no reset comes
			return
		}
		if _, err := c.Write(b); err != nil {
			return
		}
	}
}

// reserve holds a port of 127.0.0.1 that refuses connects until it listens.
func reserve(t *testing.T) (fd int, address netip.AddrPort) {
	t.Helper()
	fd = socket(t, syscall.AF_INET)
	loopback := [4]byte{127, 0, 0, 1}
	Must(t, syscall.Bind(fd, &syscall.SockaddrInet4{Addr: loopback}))
	port := must(syscall.Getsockname(fd))(t).(*syscall.SockaddrInet4).Port
	return fd, netip.AddrPortFrom(netip.AddrFrom4(loopback), uint16(port))
}

func socket(t *testing.T, family int) int {
	t.Helper()
	fd := must(syscall.Socket(family, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0))(t)
	t.Cleanup(func() { syscall.Close(fd) })
	return fd
}

func start(t *testing.T, c watch.Config, to netip.AddrPort) *watch.Watcher {
	t.Helper()
	c.To, c.Short = []netip.AddrPort{to}, time.Minute
	w := must(watch.Start(c))(t)
	t.Cleanup(func() { Must(t, w.Close()) })
	return w
}

// now reports without waiting.
func now(t *testing.T, w *watch.Watcher) watch.Report {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	return must(w.Next(ctx))(t)
}

func onlyRow(t *testing.T, r watch.Report) watch.Row {
	t.Helper()
	if len(r.Rows) != 1 {
		t.Fatalf("want one row, got %+v", r)
	}
	return r.Rows[0]
}
