package conns

import (
	"context"
	"log/slog"
	"sync"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// Labeler returns the statement that labels a session on the server, or "".
type Labeler func(*dialect.Dialect) string

// labelers maps a *poolgate.Gate to its Labeler.
var labelers sync.Map

// SetLabel has the pools on g label each connection that they open until remove
// is called, and retire those that they have now as they fall idle. It does
// nothing, and returns false, if g has a label already.
func SetLabel(g *poolgate.Gate, label Labeler) (remove func(), ok bool) {
	if _, taken := labelers.LoadOrStore(g, label); taken {
		return nil, false
	}
	budgets.mu.Lock()
	b := budgets.of[g]
	budgets.mu.Unlock()
	if b != nil {
		b.mu.Lock()
		for _, p := range b.pools {
			for c := range p.conns {
				// A connection that is still dialing has no dialect yet.
				if c.fate == kept && !c.closingLocked() && (c.phase == dialing || label(c.Dialect()) != "") {
					c.fate = aged
				}
			}
		}
		b.mu.Unlock()
		b.kick()
	}
	return func() { labelers.Delete(g) }, true
}

// Label runs the statement from [SetLabel], if there is one. A source calls it
// at the end of a dial. A server that refuses the label still gets its connection.
func (c *Conn) Label(ctx context.Context, d *dialect.Dialect, s dialect.Session) error {
	label, ok := labelers.Load(c.pool.gate)
	if !ok {
		return nil
	}
	statement := label.(Labeler)(d)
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
