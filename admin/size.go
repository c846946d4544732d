package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/pool/conns"
)

// askServerWithin leaves ctl time to hear why a change was refused.
const askServerWithin = 3 * time.Second

// size is the pool's size as configured, before a fleet's share caps it.
func (h *poolAPI) size() int { return h.manager.Gate().Config().MaxConns }

// checkGrowth says why the server cannot give a pool that grows to size its
// connections. A pool can always shrink, whatever state the server is in.
func (h *poolAPI) checkGrowth(ctx context.Context, from, size int) error {
	if size <= from {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, askServerWithin)
	defer cancel()
	c, err := conns.CapacityOf(ctx, h.manager.Gate())
	if err != nil {
		return fmt.Errorf("the database did not say whether it has room for %d connections: %w", size, err)
	}
	if c == nil {
		return nil
	}
	most, why := c.Max-c.Reserved, fmt.Sprintf("it allows %d", c.Max)
	if c.Reserved > 0 {
		why += fmt.Sprintf(", reserves %d", c.Reserved)
	}
	// In a fleet the others are mostly members, and the budget divides the server among them.
	if c.Others > 0 && h.manager.FleetStatus() == nil {
		most, why = most-c.Others, why+fmt.Sprintf(", has given %d to other clients", c.Others)
	}
	if c.User > 0 && c.User < most {
		most, why = c.User, fmt.Sprintf("it allows this user %d", c.User)
	}
	if most--; size > most {
		return fmt.Errorf("the database can give this pool at most %d connections, not %d: %s, and the control connection takes one", max(most, 0), size, why)
	}
	return nil
}

// checkResize is checkGrowth for an override, which may be of any kind.
func (h *poolAPI) checkResize(ctx context.Context, o config.Override) error {
	if err := o.Validate(); err != nil || o.Kind != config.Resize {
		return err
	}
	size := h.size()
	if err := h.checkGrowth(ctx, size, o.Conns); err != nil {
		return fmt.Errorf("the pool stays at %d, because %w", size, err)
	}
	return nil
}

// warnOfGrowth makes a route of a change that may grow the pool among other things. The same
// version or phase can come from the file, where nobody could be refused, so it only warns.
func warnOfGrowth[Request any](do func(*poolAPI, call, Request) (adminapi.Change, error)) func(*poolAPI, call) {
	return change(func(h *poolAPI, c call, r Request) (adminapi.Change, error) {
		before := h.size()
		result, err := do(h, c, r)
		if err != nil {
			return result, err
		}
		if doubt := h.checkGrowth(c.r.Context(), before, h.size()); doubt != nil {
			result.Warning = doubt.Error()
		}
		return result, nil
	})
}

// capWarning says so if o is a cap that the pool is too small to reach.
func (h *poolAPI) capWarning(o config.Override) string {
	if size := h.manager.Gate().Stats().MaxConns; (o.Kind == config.CapClass || o.Kind == config.CapOperation) && o.Conns >= size {
		return fmt.Sprintf("a cap of %d holds nothing back, since the whole pool is %d", o.Conns, size)
	}
	return ""
}
