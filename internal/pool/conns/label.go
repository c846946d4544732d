package conns

import (
	"context"
	"log/slog"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// Labeler returns the statement that labels a session on the server, or "".
type Labeler func(*dialect.Dialect) string

// SetLabel has the pools on g label each connection that they open until remove
// is called, and retire those that they have now as they fall idle. It does
// nothing, and returns false, if g has a label already.
func SetLabel(g *poolgate.Gate, label Labeler) (remove func(), ok bool) {
	state := stateOf(g)
	if !state.label.CompareAndSwap(nil, &label) {
		return nil, false
	}
	state.eachPool(func(p *Pool) {
		for c := range p.conns {
			// A connection that is still dialing has no dialect yet.
			if c.fate == kept && !c.closingLocked() && (c.phase == dialing || label(c.Dialect()) != "") {
				c.fate = aged
			}
		}
		p.kick()
	})
	return func() { state.label.Store(nil) }, true
}

// Label runs the statement from [SetLabel], if there is one. A source calls it
// at the end of a dial. A server that refuses the label still gets its connection.
func (c *Conn) Label(ctx context.Context, d *dialect.Dialect, s dialect.Session) error {
	label := c.pool.state.label.Load()
	if label == nil {
		return nil
	}
	statement := (*label)(d)
	if statement == "" {
		return nil
	}
	err := s.Exec(ctx, statement)
	if dialect.Refused(err) {
		c.pool.Warn("label", "poolgate: the server refused to label a connection for its fleet", slog.Any("error", err))
		return nil
	}
	return err
}
