package incident

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

// The answers of a check.
const (
	yes     = "yes"
	no      = "no"
	unknown = "unknown"
)

type check struct {
	Name     string `json:"name"`
	Answer   string `json:"answer"`
	Evidence string `json:"evidence"`
}

func answer(ok bool) string {
	if ok {
		return yes
	}
	return no
}

// figures is what one measurement says of the work that was meant to go on.
type figures struct {
	*inspect.Snapshot
	flow    inspect.Flow
	rates   inspect.Totals
	counted bool // rates are known
	// waiting is at every layer, and onDisk the backends that wait for I/O.
	waiting, onDisk float64
	memory          inspect.Memory
	// p99 is that of the slowest class, and longestWait is at the server or PgBouncer.
	p99, longestWait inspect.Seconds
}

func (w *walk) measure(window inspect.Window, memory inspect.Memory) figures {
	f := figures{Snapshot: window.Last(), flow: window.Flow(w.unlimited), memory: memory}
	rates, seconds := window.Rates()
	f.rates, f.counted = rates, seconds > 0
	f.waiting = float64(f.flow.Waiting) + window.Mean(func(s *inspect.Server) int {
		n := s.UnreadWaits
		standbys := s.Standbys()
		for _, b := range s.Backends {
			if b.State == inspect.Locked && w.concerns(b) && !slices.Contains(standbys, b) {
				n++
			}
		}
		return n
	})
	for _, i := range f.Instances {
		for _, c := range i.Classes {
			if w.unlimited(i, c.Name) {
				f.p99 = max(f.p99, c.Recent.Wait.P99+c.Recent.Hold.P99)
			}
		}
	}
	for _, s := range window {
		for _, p := range s.Poolers {
			for _, pool := range p.Pools {
				f.waiting += float64(pool.Waiting) / float64(len(window))
				f.longestWait = max(f.longestWait, pool.LongestWait)
			}
		}
		for _, b := range s.Backends() {
			if b.State == inspect.Locked && !b.WaitsForName() && w.concerns(b) {
				f.longestWait = max(f.longestWait, b.InState)
			}
			if strings.HasPrefix(b.Wait, "IO:") {
				f.onDisk += 1 / float64(len(window))
			}
		}
	}
	return f
}

// concerns reports whether a backend is in a database that the run meant to help.
// A MySQL session that has chosen none may use any.
func (w *walk) concerns(b *inspect.Backend) bool {
	return b.Database == "" || w.filter.InDatabase(b) || slices.ContainsFunc(w.chosen, func(chosen *inspect.Backend) bool { return chosen.Database == b.Database })
}

// unlimited reports whether a class is one that the plan, or an operator before
// it, did not mean to hold back.
func (w *walk) unlimited(i *inspect.Instance, class poolgate.Class) bool {
	return !slices.ContainsFunc(lowPriority(i), func(c adminapi.Class) bool { return c.Name == class }) &&
		!slices.ContainsFunc(w.toPause(i), func(o config.Override) bool { return o.Target == string(class) }) &&
		!slices.ContainsFunc(i.Classes, func(c adminapi.Class) bool { return c.Name == class && c.Paused })
}

// awaitRecovery measures until no check fails or the time is up.
func (w *walk) awaitRecovery(ctx context.Context, c console) (recovered bool, err error) {
	c.say("")
	c.say("Verifying, for up to %v.", max(w.verify, w.sample))
	before := w.measure(w.before, w.memory)
	for end := time.Now().Add(w.verify); ; {
		window, err := w.sampler.Collect(ctx, w.sample)
		if err != nil {
			return false, fmt.Errorf("verifying: %w", err)
		}
		after := w.measure(window, w.sampler.Memory(ctx))
		w.report.Checks = judge(before, after, adminapi.SecondsOf(w.p99))
		recovered = !slices.ContainsFunc(w.report.Checks, func(c check) bool { return c.Answer == no })
		if recovered || !time.Now().Before(end) {
			break
		}
	}
	var rows [][]string
	for _, check := range w.report.Checks {
		rows = append(rows, []string{fmt.Sprintf("%-7s", check.Answer), check.Name, check.Evidence})
	}
	for _, line := range inspect.Table(rows) {
		c.say("%s", line)
	}
	if len(w.Instances) > 0 {
		c.say("")
		c.say("The overrides expire %v after they were set. To end them sooner: poolgate incident --undo", w.lasts)
	}
	return recovered, nil
}

func judge(before, after figures, p99 inspect.Seconds) []check {
	return []check{refusals(before, after), waiting(before, after), completions(before, after), tail(before, after, p99), adminPath(after), pressure(before, after)}
}

func change(what string, before, after float64) string {
	return fmt.Sprintf("%s: %s, then %s", what, inspect.Rate(before), inspect.Rate(after))
}

func refusals(before, after figures) check {
	c := check{Name: "unintended refusals stopped"}
	was, is := before.flow.Refused+before.rates.Refused, after.flow.Refused+after.rates.Refused
	switch s := after.Server; {
	case after.TurnedAway || s != nil && s.Connections >= s.Slots():
		c.Answer, c.Evidence = no, "the server has no slot left for an ordinary role"
	case len(after.Instances) > 0 || after.counted && !s.IsPostgres():
		c.Answer, c.Evidence = answer(is == 0), change("refusals a second, outside the limited classes", was, is)
	default:
		c.Answer, c.Evidence = unknown, "PostgreSQL and PgBouncer count none; give --admin"
	}
	return c
}

func waiting(before, after figures) check {
	return check{"waiting fell", answer(after.waiting < 1 || after.waiting <= before.waiting/2), change("waiting at all layers", before.waiting, after.waiting)}
}

func completions(before, after figures) check {
	c := check{Name: "useful completions recovered", Answer: unknown}
	if f := after.flow; len(after.Instances) > 0 {
		c.Evidence = change("completions a second", before.flow.Completed, f.Completed)
		switch {
		case f.Calls() > 0:
			c.Answer = answer(f.Completed >= 0.95*f.Calls())
			c.Evidence += fmt.Sprintf("; %.0f%% of calls", 100*f.Completed/f.Calls())
		case f.Waiting > 0 || after.waiting >= 1:
			c.Answer = no
		default:
			c.Evidence += "; no call ended"
		}
		return c
	}
	if !before.counted || !after.counted {
		c.Evidence = "nothing counted them; give --dsn or --admin"
		return c
	}
	// Our own queries reach PostgreSQL's counters late, which blurs them by this much.
	const blur = 5
	was, is := before.rates.Completed, after.rates.Completed
	c.Evidence = change("completed on the server a second", was, is)
	switch {
	case is > 1.2*was+blur:
		c.Answer = yes
	case is < was/2-blur || is < blur && after.waiting >= 1:
		c.Answer = no
	default:
		c.Evidence += "; the normal rate is not known"
	}
	return c
}

// tail also looks at the waits in progress, since percentiles cover only the calls that have ended.
func tail(before, after figures, limit inspect.Seconds) check {
	c := check{Name: "tail latency recovered", Answer: answer(max(after.p99, after.longestWait) <= limit)}
	var facts []string
	if after.p99 > 0 {
		facts = append(facts, fmt.Sprintf("p99 of wait and hold: %v, then %v", before.p99, after.p99))
	}
	if after.Server != nil || len(after.Poolers) > 0 {
		facts = append(facts, fmt.Sprintf("longest wait for a lock or a pooler: %v, then %v", before.longestWait, after.longestWait))
	}
	switch {
	case after.p99 > 0 || c.Answer == no:
		facts = append(facts, fmt.Sprint("--p99 is ", limit))
	case len(after.Instances) > 0:
		c.Answer, facts = unknown, append(facts, "no call ended")
	default:
		c.Answer, facts = unknown, append(facts, "the latency of calls needs --admin")
	}
	c.Evidence = strings.Join(facts, "; ")
	return c
}

func adminPath(after figures) check {
	c := check{Name: "the admin path works", Answer: no}
	switch s := after.Server; {
	case after.Silent > 0:
		c.Evidence = after.Unanswered().Error()
	case slices.ContainsFunc(after.Instances, func(i *inspect.Instance) bool { return !i.CanChange }):
		c.Evidence = "an instance lets us look but not change"
	case s == nil:
		c.Answer, c.Evidence = unknown, "the database was not asked; give --dsn"
	default:
		c.Answer = answer(s.Connections+1 < s.Slots() || s.MayUseReserved && s.Connections+1 < s.MaxConnections)
		c.Evidence = "every source answers. " + slotsLeft(s)
	}
	return c
}

// pressure allows for the I/O that restored work brings with it.
func pressure(before, after figures) check {
	c := check{Name: "no new memory or I/O pressure", Answer: unknown, Evidence: "the database gave no figures"}
	if !before.counted || !after.counted {
		return c
	}
	work := max(1, after.rates.Completed/max(1, before.rates.Completed))
	grew := func(was, is, slack float64) bool { return is > 2*was*work+slack }
	worse := grew(before.rates.Spills, after.rates.Spills, 1+after.rates.Completed/100) ||
		grew(before.rates.DiskReads, after.rates.DiskReads, 1000+after.rates.Completed) || after.onDisk > 2*before.onDisk+2
	c.Evidence = change("spills to disk a second", before.rates.Spills, after.rates.Spills) + "; " + change("page reads", before.rates.DiskReads, after.rates.DiskReads)
	if after.Server.IsPostgres() {
		c.Evidence += "; " + change("waiting for I/O", before.onDisk, after.onDisk)
	}
	if was, is := before.memory.Free, after.memory.Free; was > 0 && is > 0 {
		worse = worse || is < was/2
		c.Evidence += fmt.Sprintf("; free memory: %s, then %s", humanize.IBytes(was), humanize.IBytes(is))
	} else {
		c.Evidence += "; free memory could not be seen"
	}
	c.Answer = answer(!worse)
	return c
}
