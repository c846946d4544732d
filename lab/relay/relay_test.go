package relay_test

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
)

const (
	patience = 30 * time.Second
	pause    = 60 * time.Millisecond
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// end is one side of a stream, driven by the test.
type end struct {
	net.Conn
	t *testing.T
}

func (e end) send(text string) {
	e.t.Helper()
	_, err := io.WriteString(e, text)
	Must(e.t, err)
}

func (e end) read(n int, limit time.Duration) (string, error) {
	_ = e.SetReadDeadline(time.Now().Add(limit))
	buf := make([]byte, n)
	n, err := io.ReadFull(e, buf)
	return string(buf[:n]), err
}

func (e end) expect(want string) {
	e.t.Helper()
	if got, err := e.read(len(want), patience); got != want {
		e.t.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

func (e end) expectSilence() {
	e.t.Helper()
	if got, err := e.read(1, pause); !errors.Is(err, os.ErrDeadlineExceeded) {
		e.t.Fatalf("read %q, %v; want silence", got, err)
	}
}

func (e end) expectEnd() {
	e.t.Helper()
	if got, err := e.read(1, patience); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		e.t.Fatalf("read %q, %v; want the stream to end", got, err)
	}
}

type rig struct {
	*relay.Relay
	t      *testing.T
	target net.Listener
}

func listen(t *testing.T) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	Must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	target := listen(t)
	r, err := relay.Start(target.Addr().String())
	Must(t, err)
	t.Cleanup(r.Close)
	return &rig{r, t, target}
}

func (r *rig) end(c net.Conn, err error) end {
	Must(r.t, err)
	r.t.Cleanup(func() { _ = c.Close() })
	return end{c, r.t}
}

func (r *rig) dial() end { return r.end(net.Dial("tcp", r.Addr())) }

// connect opens a stream and sends its first message.
func (r *rig) connect(first string) (client, server end) {
	client = r.dial()
	client.send(first)
	server = r.end(r.target.Accept())
	server.expect(first)
	return client, server
}

func takesAtLeast(t *testing.T, want time.Duration, f func()) {
	t.Helper()
	start := time.Now()
	f()
	if got := time.Since(start); got < want {
		t.Errorf("took %v, want at least %v", got, want)
	}
}

func TestFreezeHoldsDataAndCloseUntilThaw(t *testing.T) {
	r := newRig(t)
	client, server := r.connect("hello")
	r.Freeze()
	client.send("late")
	Must(t, client.Close())
	r.connect("a new stream works")
	server.expectSilence()
	r.Thaw()
	server.expect("late")
	server.expectEnd()
}

func TestFreezeAllSilencesNewConnections(t *testing.T) {
	r := newRig(t)
	r.FreezeAll()
	client := r.dial()
	greeted := make(chan error)
	go func() {
		server, err := r.target.Accept()
		if err == nil {
			_, err = io.WriteString(server, "greeting")
			err = errors.Join(err, server.Close())
		}
		greeted <- err
	}()
	client.expectSilence()
	r.Thaw()
	client.expect("greeting")
	Must(t, <-greeted)
}

func TestCutEndsBothSidesAndDropsHeldData(t *testing.T) {
	r := newRig(t)
	client, server := r.connect("hello")
	r.Freeze()
	client.send("lost")
	r.Cut()
	client.expectEnd()
	server.expectEnd()
	r.Close()
	Equal(t, "open streams", r.Open(), 0)
}

func TestRefusedConnectionsAreCounted(t *testing.T) {
	r := newRig(t)
	r.Refuse(true)
	// The reset can come so soon that the dial itself fails.
	if c, err := net.Dial("tcp", r.Addr()); err == nil {
		r.end(c, nil).expectEnd()
	}
	r.Refuse(false)
	r.connect("hello")
	if got := r.Accepted(); len(got) != 2 || !got[0].Refused || got[1].Refused || got[1].At.Before(got[0].At) {
		t.Errorf("accepted %+v, want one refused and then one served", got)
	}
}

func TestRedirectMovesOnlyNewConnections(t *testing.T) {
	r := newRig(t)
	client, server := r.connect("to A")
	r.target = listen(t)
	Must(t, r.Redirect(r.target.Addr().String()))
	r.connect("to B")
	client.send("still A")
	server.expect("still A")
	if r.Redirect("no address") == nil {
		t.Error("a malformed target was taken")
	}
}

func TestDelayAppliesInBothDirections(t *testing.T) {
	r := newRig(t)
	client, server := r.connect("hello")
	r.Delay(pause)
	takesAtLeast(t, 2*pause, func() {
		client.send("ping")
		server.expect("ping")
		server.send("pong")
		client.expect("pong")
	})
}

func TestRoundTripDelaysRequests(t *testing.T) {
	r := newRig(t)
	client, server := r.connect("hello")
	r.RoundTrip(pause)
	takesAtLeast(t, pause, func() {
		client.send("ping")
		server.expect("ping")
	})
}

func TestHandshakesAndCancelsAreDelayedApart(t *testing.T) {
	const cancelRequest = "\x00\x00\x00\x10\x04\xd2\x16\x2epid_key_"
	r := newRig(t)
	r.SlowHandshakes(pause)
	r.DelayCancels(time.Hour)
	takesAtLeast(t, pause, func() { r.connect("a startup message") })
	r.SlowHandshakes(time.Hour)
	r.DelayCancels(pause)
	takesAtLeast(t, pause, func() {
		client := r.dial()
		client.send(cancelRequest)
		Must(t, client.Close())
		r.end(r.target.Accept()).expect(cancelRequest)
	})
	if all, dials := len(r.Accepted()), len(r.Dials()); all != 2 || dials != 1 {
		t.Errorf("%d connections and %d dials, want 2 and 1", all, dials)
	}
}

func TestWithheldReplyComesAfterThaw(t *testing.T) {
	r := newRig(t)
	client, server := r.connect("hello")
	withheld := r.WithholdReply(relay.Commit)
	for _, request := range []string{"set autocommit=1; begin isolation level read committed", "\x03COMMIT"} {
		client.send(request)
		server.expect(request)
		server.send("ok")
		if request[0] == 's' {
			client.expect("ok")
		}
	}
	<-withheld
	client.expectSilence()
	r.Thaw()
	client.expect("ok")
}

func TestDroppedRequestNeverArrives(t *testing.T) {
	r := newRig(t)
	client, server := r.connect("hello")
	dropped := r.DropRequest(relay.Contains("order 7"))
	client.send("insert order 7")
	<-dropped
	server.expectEnd()
	client.expectEnd()
}
