package metrics

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/poolgate/poolgate"
)

// other is the series of every operation that has none of its own.
const other = "other"

// operations chooses the operations that get series of their own. A choice is never
// undone, or the number of series that were ever exported would have no bound.
type operations struct {
	most int
	// named counts from the reading before the operation was named, so that what
	// "other" has counted stays there.
	named   map[string]*counts
	last    map[string]counts
	lastAll counts
}

type counts struct {
	admitted, refused uint64
	hold, sql         time.Duration
}

func countsOf(u *poolgate.Usage) counts {
	return counts{u.Admitted, refusals(u), u.Hold.Sum, u.SQL.Sum}
}

func (c counts) plus(d counts) counts {
	return counts{c.admitted + d.admitted, c.refused + d.refused, c.hold + d.hold, c.sql + d.sql}
}

// minus stops at zero, since an operation that the gate has retired starts again.
func (c counts) minus(d counts) counts {
	return counts{c.admitted - min(c.admitted, d.admitted), c.refused - min(c.refused, d.refused), max(c.hold-d.hold, 0), max(c.sql-d.sql, 0)}
}

// Half the names are kept for operations that matter: those with over one part in
// mattersAt of the time held, or of the refusals, between two readings.
const mattersAt = 20

func (o *operations) read(r *Reading) {
	if o.most < 0 {
		return
	}
	now, held := map[string]counts{}, map[string]int{}
	for i := range r.Stats.Operations {
		op := &r.Stats.Operations[i]
		name := label(op.Name)
		now[name] = now[name].plus(countsOf(&op.Usage))
		held[name] += op.Running
	}
	delete(now, other)
	all := countsOf(&r.Stats.Usage)
	o.name(now, all.minus(o.lastAll))

	rest, restHeld := all, r.Stats.Running
	for name, c := range o.named {
		*c = c.plus(now[name].minus(o.last[name]))
		rest, restHeld = rest.minus(*c), restHeld-held[name]
		r.addOperation(name, *c, held[name])
	}
	r.addOperation(other, rest, restHeld)
	o.last, o.lastAll = now, all
}

func (o *operations) name(now map[string]counts, recent counts) {
	if len(o.named) >= o.most {
		return
	}
	for _, name := range slices.SortedFunc(maps.Keys(now), func(a, b string) int { return cmp.Compare(now[b].hold, now[a].hold) }) {
		part := now[name].minus(o.last[name])
		matters := part.hold > recent.hold/mattersAt || part.refused > recent.refused/mattersAt
		if o.named[name] == nil && len(o.named) < o.most && (matters || 2*len(o.named) < o.most) {
			o.named[name] = new(counts)
		}
	}
}

func (r *Reading) addOperation(name string, c counts, held int) {
	r.add(opRunning, float64(held), name)
	r.add(opAdmitted, float64(c.admitted), name)
	r.add(opRefused, float64(c.refused), name)
	r.add(opHold, c.hold.Seconds(), name)
	r.add(opSQL, c.sql.Seconds(), name)
}
