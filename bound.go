package poolgate

import (
	"fmt"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// BoundKind names a limit on leases.
type BoundKind string

// The limits that can hold a call back.
const (
	BoundPool      BoundKind = "pool"       // MaxConns, or a fleet's share
	BoundAdaptive  BoundKind = "adaptive"   // the limit beyond which the database was found to do no more
	BoundHandle    BoundKind = "handle"     // the size of one pool or handle, as from SetMaxOpenConns
	BoundClass     BoundKind = "class"      // ClassConfig.MaxConns, or a pause
	BoundReserves  BoundKind = "reserves"   // what other classes' reserves leave
	BoundSlowWork  BoundKind = "slow_work"  // slow work leaves room for quick work
	BoundStuckWork BoundKind = "stuck_work" // the same while leases are stuck, for all work that has not finished since
	BoundOperation BoundKind = "operation"  // OperationConfig.MaxConns
	BoundKey       BoundKind = "key"        // the limit given to WithKey
)

// Bound says which limit held a call back. It is zero if none did.
type Bound struct {
	Kind BoundKind
	// InUse is how much of Limit was taken.
	InUse, Limit int
	// ExpectedWait and ExpectedHold are how long the call could expect to wait and
	// then to hold its connection. They are zero if the gate had yet to learn that.
	ExpectedWait, ExpectedHold time.Duration
}

func (b Bound) String() string {
	text := fmt.Sprintf("the %s limit is %d, with %d in use", b.Kind, b.Limit, b.InUse)
	if b.ExpectedWait+b.ExpectedHold == 0 {
		return text
	}
	const grain = 100 * time.Microsecond
	return fmt.Sprintf("%s; expected wait %v, hold %v", text, b.ExpectedWait.Round(grain), b.ExpectedHold.Round(grain))
}

var boundKinds = [...]BoundKind{
	sched.PoolLimit: BoundPool, sched.LearnedLimit: BoundAdaptive, sched.GroupLimit: BoundHandle,
	sched.ClassLimit: BoundClass, sched.ReserveLimit: BoundReserves, sched.SlowLimit: BoundSlowWork,
	sched.StuckLimit: BoundStuckWork, sched.OperationLimit: BoundOperation, sched.KeyLimit: BoundKey,
}

func boundOf(why sched.Why) Bound {
	if why.InUse < why.Size || why.Limit == sched.NoLimit {
		return Bound{}
	}
	return Bound{boundKinds[why.Limit], int(why.InUse), int(why.Size), why.Wait, why.Hold}
}
