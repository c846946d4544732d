package config

import (
	"fmt"
	"log/slog"
	"strings"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
)

// Cancellation counts what became of the leases of a cancelled operation.
type Cancellation struct {
	// Stopped have lost their connections.
	Stopped int
	// Committing were left alone, since a COMMIT that is cut off has no known outcome.
	Committing int
	// Unstoppable go on for now: their driver cannot be interrupted, they came
	// from [poolgate.Gate.Acquire], or they carry the short reads of other calls.
	Unstoppable int
}

// Cancel takes back every connection that an operation holds now on this
// instance. Its statements are stopped, its open transactions roll back, and
// their callers get [poolgate.ErrCancelled]. Cancel does not wait for the server.
// Calls that are waiting, and later ones, run as usual unless [BlockOperation] is in force.
func (m *Manager) Cancel(operation string, by Author) (Cancellation, error) {
	if err := by.check(); err != nil {
		return Cancellation{}, err
	}
	if strings.TrimSpace(operation) == "" || len(operation) > maxText {
		return Cancellation{}, fmt.Errorf("a cancel needs the name of an operation, of at most %d bytes", maxText)
	}
	m.mu.Lock()
	defer m.unlock()
	if m.closed {
		return Cancellation{}, errClosed
	}
	if mode := m.gate.Config().Mode; mode != poolgate.Enforce {
		return Cancellation{}, fmt.Errorf("the mode is %s, in which no connection is taken back; override the mode to enforce first", mode)
	}
	c := Cancellation((*gate.Gate)(m.gate).Cancel(operation))
	detail := fmt.Sprintf("%s: %d stopped", operation, c.Stopped)
	if left := c.Committing + c.Unstoppable; left > 0 {
		detail += fmt.Sprintf(", %d left running", left)
	}
	m.recordLocked(slog.LevelWarn, "operation cancelled", detail, by)
	return c, nil
}
