package poolgate

import (
	"errors"
	"fmt"
	"time"
)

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
