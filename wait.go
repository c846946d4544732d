package poolgate

import (
	"context"
	"time"
)

// Wait describes a call that queued or was refused, for [Config.OnWait].
type Wait struct {
	Class     Class
	Operation string
	// Waited is the time in the gate's queue, which has just ended.
	Waited time.Duration
	// Refusal is nil if the call was admitted.
	Refusal *Refusal
}

func (l *lease) reportWait(ctx context.Context) {
	if l.policy.OnWait == nil || l.ready == nil && l.refusal == nil {
		return
	}
	l.policy.OnWait(ctx, Wait{
		Class: l.class.name, Operation: l.name(), Waited: l.gate.now() - l.ticket.Arrived, Refusal: l.refusal,
	})
}
