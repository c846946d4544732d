package gate

import (
	"slices"
)

// Cancellation counts what became of the leases of a cancelled operation.
type Cancellation struct {
	// Stopped have lost their connections.
	Stopped int
	// Committing were left alone, since a COMMIT that is cut off has no known outcome.
	Committing int
	// Unstoppable go on for now: their driver cannot be interrupted, they
	// came from Gate.Acquire, or they carry the short reads of other calls.
	Unstoppable int
}

// Cancel takes back the connections that an operation holds now.
func (g *Gate) Cancel(operation string) (c Cancellation) {
	leases := map[*Lease]bool{}
	g.mu.Lock()
	for l := g.holders.head; l != nil; l = l.next {
		switch {
		case !l.isOf(operation):
		case l.direct(), l.carries:
			c.Unstoppable++
		default:
			leases[l] = true
		}
	}
	pools := slices.Clone(g.pools)
	g.mu.Unlock()
	for _, pool := range pools {
		pool.Cancel(leases, &c)
	}
	return c
}

// isOf is stricter than a rule, which also matches named work by its function:
// that work is listed as another operation.
func (l *Lease) isOf(operation string) bool {
	return l.name() == operation || l.tags.Operation == "" && slices.Contains(l.site.names(l.name()), operation)
}
