package fleettest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

// Process is a running instance.
type Process struct {
	t     *testing.T
	cmd   *exec.Cmd
	stdin io.WriteCloser
	log   bytes.Buffer
	wait  func() error

	mu       sync.Mutex
	readings []Reading
}

// Start runs the test binary again as an instance, which the test's end kills.
// It exits by itself if the test binary dies.
func Start(t *testing.T, spec Spec) *Process {
	t.Helper()
	program, err := os.Executable()
	expect.Must(t, err)
	text, err := json.Marshal(spec)
	expect.Must(t, err)
	p := &Process{t: t, cmd: exec.Command(program), readings: []Reading{{}}}
	p.cmd.Env = append(os.Environ(), specEnv+"="+string(text), "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	p.cmd.Stderr = &p.log
	p.stdin, err = p.cmd.StdinPipe()
	expect.Must(t, err)
	stdout, err := p.cmd.StdoutPipe()
	expect.Must(t, err)
	expect.Must(t, p.cmd.Start())
	var reader sync.WaitGroup
	reader.Go(func() {
		var r Reading
		for in := json.NewDecoder(stdout); in.Decode(&r) == nil; {
			p.mu.Lock()
			p.readings = append(p.readings, r)
			p.mu.Unlock()
		}
	})
	p.wait = sync.OnceValue(func() error {
		reader.Wait()
		return p.cmd.Wait()
	})
	t.Cleanup(func() {
		if p.Kill(); p.cmd.ProcessState.ExitCode() > 0 {
			t.Errorf("instance %s: %v", p.Name(), p.cmd.ProcessState)
		}
		if t.Failed() {
			t.Logf("instance %s ended at %+v\n%s", p.Name(), p.Now(), &p.log)
		}
	})
	return p
}

// Name is the instance's name in its fleet.
func (p *Process) Name() string { return fmt.Sprint(p.cmd.Process.Pid) }

// Load sets how many workers call the database in a loop.
func (p *Process) Load(workers int) {
	p.t.Helper()
	_, err := fmt.Fprintln(p.stdin, workers)
	expect.Must(p.t, err)
}

// Stop has the instance finish its work and leave. It does not wait.
func (p *Process) Stop() { expect.Must(p.t, p.stdin.Close()) }

// Wait waits for a stopped instance to exit.
func (p *Process) Wait() { expect.Must(p.t, p.wait()) }

// Kill is kill -9.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // it may have exited
	_ = p.wait()             // which says that it was killed
}

// Now returns the latest reading.
func (p *Process) Now() Reading {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.readings[len(p.readings)-1]
}

// window is what goodput is measured over: a whole number of holds.
const window = 5 * hold

// Goodput returns the calls completed a second, over the latest half second.
func (p *Process) Goodput() float64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := p.readings[len(p.readings)-1]
	for i := len(p.readings) - 1; i >= 0; i-- {
		if span := last.At - p.readings[i].At; span >= window {
			return float64(last.Done-p.readings[i].Done) / span.Seconds()
		}
	}
	return 0
}

// steadyGoodput waits until conns connections are open, and then measures.
func (p *Process) steadyGoodput(conns int, span time.Duration) float64 {
	p.t.Helper()
	Await(p.t, fmt.Sprint(conns, " open connections"), func() bool { return p.Now().Open >= conns })
	time.Sleep(window)
	first := p.Now()
	Await(p.t, "readings", func() bool { return p.Now().At >= first.At+span })
	last := p.Now()
	return float64(last.Done-first.Done) / (last.At - first.At).Seconds()
}

// Await waits for a state of a fleet. A machine that stalls a leader for a third
// of a lease starts a new term, so on a busy one this can take many tries.
func Await(t *testing.T, what string, cond func() bool) {
	t.Helper()
	testdb.Within(t, 3*time.Minute, what, cond)
}
