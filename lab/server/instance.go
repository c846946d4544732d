package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	// patience bounds a start or a stop. Either takes about a second on an
	// idle machine.
	patience     = 90 * time.Second
	pollInterval = 10 * time.Millisecond
)

// instance is what all servers share: a directory, a port and a process that
// can be stopped and started again.
type instance struct {
	// Endpoint reaches the server's first database as its superuser.
	Endpoint

	name  string
	dir   string
	port  string
	ports ports
	owner *owner

	argv        []string
	ping        func(context.Context, Endpoint) error
	stopSignal  syscall.Signal // ends sessions and shuts down cleanly
	crashSignal syscall.Signal // ends the server and its children at once

	mu     sync.Mutex
	proc   *os.Process // nil while stopped
	closed bool
}

// launch makes the directory, has prepare fill it and set argv, and starts the
// server. After a failure nothing is left.
func (s *instance) launch(ctx context.Context, account string, prepare func() error) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("starting %s: %w", s.name, errors.Join(err, s.Close()))
		}
	}()
	if s.port, err = s.ports.reserve(); err != nil {
		return err
	}
	s.Addr = net.JoinHostPort(host, s.port)
	if s.dir, err = os.MkdirTemp("", "poolgate-"+strings.ToLower(s.name)+"-"); err != nil {
		return err
	}
	if s.owner, err = newOwner(s.dir, account, s.crashSignal); err != nil {
		return err
	}
	if err := prepare(); err != nil {
		return err
	}
	return s.Start(ctx)
}

// Address returns Addr, for code that takes any kind of server.
func (s *instance) Address() string { return s.Addr }

func (s *instance) path(name string) string { return filepath.Join(s.dir, name) }

// write makes a file that only the server's account can read.
func (s *instance) write(name, content string) error {
	if err := os.WriteFile(s.path(name), []byte(content), 0o600); err != nil {
		return err
	}
	return s.owner.give(s.path(name))
}

// spawn starts a program with its output appended to the log. The user's PG*
// and MYSQL* variables are left out: they describe some other server.
func (s *instance) spawn(argv []string, env ...string) (*os.Process, error) {
	log, err := os.OpenFile(s.path("log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = s.dir, log, log
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "PG") || strings.HasPrefix(v, "MYSQL")
	})
	cmd.Env = append(append(cmd.Env, "LC_ALL=C", "TMPDIR="+s.dir), env...)
	if err := s.owner.start(cmd); err != nil {
		return nil, err
	}
	return cmd.Process, nil
}

// run runs a set-up program to its end.
func (s *instance) run(ctx context.Context, argv []string, env ...string) error {
	proc, err := s.spawn(argv, env...)
	if err != nil {
		return err
	}
	defer s.owner.forget()
	defer context.AfterFunc(ctx, func() { kill(proc) })()
	state, err := proc.Wait()
	switch {
	case err != nil:
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	case !state.Success():
		return fmt.Errorf("%s: %s\n%s", filepath.Base(argv[0]), state, s.logTail())
	}
	return nil
}

// Start starts a stopped server on the same port and data, and waits until it
// accepts a login.
func (s *instance) Start(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return fmt.Errorf("%s is closed", s.name)
	}
	if s.proc != nil {
		return nil
	}
	proc, err := s.spawn(s.argv)
	if err != nil {
		return err
	}
	s.proc = proc
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		err := s.ping(ctx, s.Endpoint)
		switch {
		case err == nil:
			return nil
		case s.reapLocked():
			return fmt.Errorf("%s exited:\n%s", s.name, s.logTail())
		case ctx.Err() != nil:
			return errors.Join(ctx.Err(), err, s.haltLocked(context.WithoutCancel(ctx), s.crashSignal))
		}
		time.Sleep(pollInterval)
	}
}

// Stop ends all sessions, shuts the server down cleanly and waits for it.
func (s *instance) Stop(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.haltLocked(ctx, s.stopSignal)
}

// Crash ends the server with no shutdown, so that the next Start recovers.
func (s *instance) Crash(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.haltLocked(ctx, s.crashSignal)
}

// Restart is Stop and then Start.
func (s *instance) Restart(ctx context.Context) error {
	if err := s.Stop(ctx); err != nil {
		return err
	}
	return s.Start(ctx)
}

// Close ends the server and removes its files. Calling it again does nothing.
func (s *instance) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	s.closed = true
	err := s.haltLocked(context.Background(), s.crashSignal)
	if s.owner != nil {
		err = errors.Join(err, s.owner.close())
	}
	return errors.Join(err, s.ports.release(), os.RemoveAll(s.dir))
}

// Log returns what the server and its set-up programs have printed so far.
func (s *instance) Log() string {
	b, _ := os.ReadFile(s.path("log")) // no file means no output
	return string(b)
}

func (s *instance) logTail() string {
	lines := strings.Split(strings.TrimSpace(s.Log()), "\n")
	return strings.Join(lines[max(0, len(lines)-12):], "\n")
}

func (s *instance) haltLocked(ctx context.Context, sig syscall.Signal) error {
	if s.reapLocked() {
		return nil
	}
	s.owner.signal(s.proc, sig)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for !s.reapLocked() {
		if ctx.Err() != nil {
			return fmt.Errorf("stopping %s: %w", s.name, ctx.Err())
		}
		time.Sleep(pollInterval)
	}
	return nil
}

// reapLocked reports whether the server is stopped. Polling spares a goroutine
// blocked in Wait, which tests that look for goroutine leaks would find.
func (s *instance) reapLocked() bool {
	if s.proc != nil && exited(s.proc) {
		_ = s.proc.Release() // only frees the handle
		s.proc = nil
		s.owner.forget()
	}
	return s.proc == nil
}
