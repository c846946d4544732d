package scenario

import (
	"fmt"
	"strings"
	"time"
)

// DescribePool returns the scenario's pools in words.
func (s Scenario) DescribePool() string {
	if s.Instances > 1 {
		return fmt.Sprintf("%d pools of %d", s.Instances, s.Pool)
	}
	return fmt.Sprintf("a pool of %d", s.Pool)
}

// Describe returns the stream's load in words.
func (s Stream) Describe() string {
	var parts []string
	add := func(when bool, format string, value string) {
		if when {
			parts = append(parts, fmt.Sprintf(format, value))
		}
	}
	add(len(s.Rate) > 0, "%s", describe(s.Rate, Goodput.Format))
	add(s.Workers > 0, "%s workers", Number(float64(s.Workers)))
	add(s.Sites > 1, "%s call sites", Number(float64(s.Sites)))
	add(s.Lookup, "%s", "a lookup first")
	add(s.Statements > 1, "%s statements in a row", Number(float64(s.Statements)))
	add(s.Work == Sleep, "holds of %s", describe(s.Hold, Duration))
	add(s.Work == Locked, "reads the locked table, then holds %s", describe(s.Hold, Duration))
	add(s.Work == HotRow, "locks a row for %s", describe(s.Hold, Duration))
	add(s.Work == CPU, "%s", "hashes 10,000 rows")
	add(s.Work == PointRead, "%s", "reads one row by its key")
	add(s.Key == AnyKey, "%s", "random keys")
	add(s.Key == OneKey, "%s", "one key")
	add(s.Inline, "%s", "key in the SQL")
	add(s.InTx, "%s", "in a transaction")
	add(s.NoContext, "%s", "no context")
	add(s.ContextTimeout() > 0 && !s.AcquireOnly, "%s deadline", Duration(s.ContextTimeout()))
	add(s.ContextTimeout() != s.Deadline, "judged by %s", Duration(s.Deadline))
	add(s.Deadline > 0 && s.AcquireOnly, "%s deadline on the acquire", Duration(s.Deadline))
	add(s.CancelAfter > 0, "cancels after %s", Duration(s.CancelAfter))
	add(s.Retries > 0, "%s retries", Number(float64(s.Retries)))
	add(s.Class != "", "class %s", s.Class)
	return strings.Join(parts, "; ")
}

func describe[V float64 | time.Duration](s Schedule[V], format func(V) string) string {
	switch {
	case len(s) == 0:
		return format(0)
	case len(s) > 3:
		return fmt.Sprintf("%s, and %s for %s every %s",
			format(s[0].Value), format(s[1].Value), Duration(s[2].From-s[1].From), Duration(s[3].From-s[1].From))
	}
	text := format(s[0].Value)
	for _, step := range s[1:] {
		text += fmt.Sprintf(", then %s from %s", format(step.Value), Duration(step.From))
	}
	return text
}

// Duration formats d in milliseconds, or from a second up in seconds.
func Duration(d time.Duration) string {
	if d >= time.Second {
		return Number(d.Seconds()) + " s"
	}
	return Number(1000*d.Seconds()) + " ms"
}
