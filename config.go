package poolgate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"
)

// Config is a gate's whole policy. Its zero values are good defaults, and
// [Gate.Update] changes it live.
type Config struct {
	// MaxConns is the most connections that the pool opens, apart from one
	// for control. Zero means the pgx config's MaxConns in pgxgate, and
	// elsewhere the number of CPUs or 10, whichever is greater.
	MaxConns int
	// MaxQueue is the most callers that may wait. Zero means 10,000.
	MaxQueue int
	// MaxWait limits how long a caller waits for a connection. Zero means
	// until its deadline or, if it has none, until no holder has made progress
	// for 30 seconds.
	MaxWait time.Duration
	// Mode is [Enforce] unless set. The environment variable POOLGATE_MODE
	// overrides it when the gate is made.
	Mode Mode

	// Classes adjusts the built-in classes and defines new ones.
	Classes map[Class]ClassConfig
	// Callers gives a class to work whose context names none, by a prefix of
	// the full name of any function on its call stack, such as
	// "github.com/riverqueue/river". The function nearest the call decides,
	// and for one function the longest prefix.
	Callers map[string]Class
	// Operations limits operations by the name that the stats show, or by the
	// full name of the calling function. Where several entries match a call, each
	// limit comes from the one with its [WithOperation] name, or else is the tightest.
	Operations map[string]OperationConfig

	// Draining refuses new work, except that of the Admin class. Requests
	// that have started go on.
	Draining bool
	// RetriesFrozen refuses requests that the HTTP or gRPC middleware knows for
	// a retry or a hedge, and stops the retry package from making a second attempt.
	RetriesFrozen bool

	// LeakAfter is how long a lease may stay unused before it is logged as a
	// leak. Zero means 10 seconds. A pinned connection gets six times as long
	// unless callers are waiting. A report takes nothing from the holder.
	LeakAfter time.Duration
	// Conns governs the life of real connections.
	Conns ConnConfig
	// Breaker opens the circuit breaker on lasting waits, or forces it.
	Breaker BreakerConfig
	// Logger receives the start and end of trouble, leak reports and warnings. Nil means slog.Default().
	Logger *slog.Logger
	// OnWait, if set, is told of each call that queued or was refused, on that
	// call's goroutine. It is meant for tracing, and must not block or panic.
	OnWait func(context.Context, Wait) `json:"-"`
}

// Wait describes a call that queued or was refused, for [Config.OnWait].
type Wait struct {
	Class     Class
	Operation string
	// Waited is the time in the gate's queue, which has just ended.
	Waited time.Duration
	// Bound is the limit that the call waited for.
	Bound Bound
	// Refusal is nil if the call was admitted.
	Refusal *Refusal
}

// OperationConfig limits one operation.
type OperationConfig struct {
	// MaxConns caps the connections that it holds at once. Zero means no cap.
	MaxConns int
	// Blocked refuses every call.
	Blocked bool
	// MaxWait limits the wait for a connection, and MaxStatement each statement.
	// They replace the limits of the call's class, and zero means those.
	MaxWait, MaxStatement time.Duration
}

// BreakerConfig adds to the circuit breaker. With no settings it opens only
// for a database that cannot be reached.
type BreakerConfig struct {
	// Wait opens the breaker when most calls have waited at least this long for
	// a connection throughout For. Zero means that waiting never opens it.
	// Classes below Default and paused ones are meant to wait, and do not
	// count. Classes above Default, and requests that have started, still pass.
	Wait time.Duration
	// For is how long such waits must last. Zero means 30 seconds.
	For time.Duration
	// Force holds the breaker at [BreakerOpen], which passes only the Admin
	// class and requests that have started, or at [BreakerClosed].
	Force BreakerState
}

func (c BreakerConfig) validate() error {
	errs := []error{checkDuration("Config.Breaker.Wait", c.Wait), checkDuration("Config.Breaker.For", c.For)}
	if c.Force != "" && c.Force != BreakerOpen && c.Force != BreakerClosed {
		errs = append(errs, fmt.Errorf("poolgate: Config.Breaker.Force is %q; want open, closed or empty", c.Force))
	}
	if c.For > 0 && c.Wait == 0 {
		errs = append(errs, errors.New("poolgate: Config.Breaker.For is set without Config.Breaker.Wait; want the wait that opens the breaker"))
	}
	return errors.Join(errs...)
}

// Mode says how far the gate acts on its decisions. In every mode the pool
// stays within MaxConns.
type Mode string

// The modes.
const (
	// Enforce orders and refuses work.
	Enforce Mode = "enforce"
	// Observe queues in arrival order like a plain pool, and counts what it
	// would have refused. It applies no limit but MaxConns: a wait ends only
	// with its caller's context or budget, or with the gate.
	Observe Mode = "observe"
	// Off is Observe without the counts of refusals and the leak reports.
	Off Mode = "off"
)

const (
	defaultMaxQueue  = 10_000
	defaultLeakAfter = 10 * time.Second
	// Far above any real pool, and low enough that sums cannot overflow.
	maxCount   = 1_000_000
	maxClasses = 64
)

// filled returns a deep copy of c with the defaults filled in.
func (c Config) filled() Config {
	c.Classes, c.Callers, c.Operations = cloneMap(c.Classes), cloneMap(c.Callers), cloneMap(c.Operations)
	c.MaxConns, c.MaxQueue = cmp.Or(c.MaxConns, defaultMaxConns), cmp.Or(c.MaxQueue, defaultMaxQueue)
	c.Mode, c.LeakAfter = cmp.Or(c.Mode, Enforce), cmp.Or(c.LeakAfter, defaultLeakAfter)
	return c
}

var defaultMaxConns = max(10, runtime.NumCPU())

// cloneMap never returns nil, so that Update's callback can add entries.
func cloneMap[K comparable, V Class | ClassConfig | OperationConfig](m map[K]V) map[K]V {
	out := make(map[K]V, len(m))
	maps.Copy(out, m)
	return out
}

func modeFromEnv() (Mode, error) {
	m := Mode(strings.ToLower(strings.TrimSpace(os.Getenv("POOLGATE_MODE"))))
	return m, checkMode("POOLGATE_MODE", m)
}

// Validate reports every bad value, each by the name of its field.
func (c Config) Validate() error {
	errs := []error{
		checkCount("Config.MaxConns", c.MaxConns),
		checkCount("Config.MaxQueue", c.MaxQueue),
		checkDuration("Config.MaxWait", c.MaxWait),
		checkDuration("Config.LeakAfter", c.LeakAfter),
		checkMode("Config.Mode", c.Mode),
		c.Conns.validate(),
		c.Breaker.validate(),
	}
	if len(c.Classes) > maxClasses {
		return fmt.Errorf("poolgate: Config.Classes has %d entries; want at most %d", len(c.Classes), maxClasses)
	}
	reserved := 0
	for _, name := range slices.Sorted(maps.Keys(c.Classes)) {
		errs = append(errs, c.Classes[name].validate(name))
		reserved += max(0, c.Classes[name].Reserve)
	}
	if pool := cmp.Or(c.MaxConns, defaultMaxConns); pool > 0 && reserved > pool {
		errs = append(errs, fmt.Errorf("poolgate: Config.Classes: Reserve adds up to %d; want at most MaxConns, which is %d", reserved, pool))
	}
	for _, prefix := range slices.Sorted(maps.Keys(c.Callers)) {
		class := c.Callers[prefix]
		if _, defined := c.Classes[class]; !defined && builtinPriority[class] == 0 {
			errs = append(errs, fmt.Errorf("poolgate: Config.Callers[%q] is %q; want a built-in class or one in Config.Classes", prefix, class))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.Operations)) {
		op, field := c.Operations[name], fmt.Sprintf("Config.Operations[%q]", name)
		errs = append(errs, checkCount(field+".MaxConns", op.MaxConns),
			checkDuration(field+".MaxWait", op.MaxWait), checkDuration(field+".MaxStatement", op.MaxStatement))
	}
	return errors.Join(errs...)
}

func (c ClassConfig) validate(name Class) error {
	field := fmt.Sprintf("Config.Classes[%q]", name)
	if name == "" {
		return fmt.Errorf("poolgate: %s has no name; use poolgate.Default for unlabelled work", field)
	}
	errs := []error{
		checkCount(field+".Priority", c.Priority),
		checkCount(field+".Reserve", c.Reserve),
		checkCount(field+".MaxConns", c.MaxConns),
		checkDuration(field+".MaxWait", c.MaxWait),
		checkDuration(field+".MaxStatement", c.MaxStatement),
		checkDuration(field+".MaxHold", c.MaxHold),
		checkDuration(field+".Margin", c.Margin),
	}
	if c.MaxConns > 0 && c.Reserve > c.MaxConns {
		errs = append(errs, fmt.Errorf("poolgate: %s.Reserve is %d; want at most the class's MaxConns, which is %d", field, c.Reserve, c.MaxConns))
	}
	return errors.Join(errs...)
}

func checkCount(field string, n int) error {
	switch {
	case n < 0:
		return fmt.Errorf("poolgate: %s is %d; want zero or more", field, n)
	case n > maxCount:
		return fmt.Errorf("poolgate: %s is %d; want at most %d", field, n, maxCount)
	}
	return nil
}

func checkDuration(field string, d time.Duration) error {
	if d < 0 {
		return fmt.Errorf("poolgate: %s is %v; want zero or more", field, d)
	}
	return nil
}

func checkMode(field string, m Mode) error {
	if !slices.Contains([]Mode{"", Enforce, Observe, Off}, m) {
		return fmt.Errorf("poolgate: %s is %q; want enforce, observe or off", field, m)
	}
	return nil
}
