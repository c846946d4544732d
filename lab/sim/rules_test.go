package sim

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/lab/scenario"
)

var rules = map[string]sched.Rules{
	"deadline": sched.Deadline, "share": sched.Share, "room": sched.Room, "giveway": sched.GiveWay, "proof": sched.Proof,
	"statements": sched.Statements, "standing": sched.Standing, "shedding": sched.Shedding, "pricing": sched.Pricing, "knee": sched.Knee,
}

// Each rule has a file of scenarios, with a blank line between them. Each must hold,
// and must fail with that rule switched off.
func TestEachRuleEarnsItsPlace(t *testing.T) {
	for name, rule := range rules {
		text, err := os.ReadFile("testdata/" + name + ".txt")
		if err != nil {
			t.Fatal(err)
		}
		for i, block := range strings.Split(string(text), "\n\n") {
			t.Run(fmt.Sprint(name, "/", i+1), func(t *testing.T) {
				t.Parallel()
				s, opts := parse(t, block)
				if misses := missed(s, opts); len(misses) > 0 {
					t.Errorf("%v in\n%s", misses, block)
				}
				if opts.Without = rule; len(missed(s, opts)) == 0 {
					t.Errorf("this holds without the rule:\n%s", block)
				}
			})
		}
	}
}

func missed(s scenario.Scenario, opts Options) []scenario.Verdict {
	return slices.DeleteFunc(s.Judge(Run(s, opts).Figures, scenario.Rivals{}), func(v scenario.Verdict) bool { return v.Met })
}

// parse reads lines of three kinds: "pool FLAGS", "NAME FLAGS" for a stream, and
// "want NAME METRIC >= BOUND" or "<=". A schedule is written 500,1s:2000.
func parse(t *testing.T, text string) (s scenario.Scenario, opts Options) {
	opts = loopback(1)
	for line := range strings.Lines(text) {
		var err error
		switch words := strings.Fields(line); words[0] {
		case "#":
		case "pool":
			err = poolFlags(&s, &opts).Parse(words[1:])
		case "want":
			last := len(words) - 1
			target := scenario.Target{Stream: words[1], Metric: scenario.Metric(strings.Join(words[2:last-1], " "))}
			target.Relation = map[string]scenario.Relation{">=": scenario.AtLeast, "<=": scenario.AtMost}[words[last-1]]
			target.Bound, err = number(words[last])
			s.Targets = append(s.Targets, target)
		default:
			st := scenario.Stream{Name: words[0], Site: 100 * len(s.Streams), Pause: 5 * ms}
			err = streamFlags(&st).Parse(words[1:])
			s.Streams = append(s.Streams, st)
			s.Tail = max(s.Tail, min(st.Deadline, 2*sec))
		}
		if err != nil {
			t.Fatalf("%q: %v", line, err)
		}
	}
	return s, opts
}

func poolFlags(s *scenario.Scenario, opts *Options) *flag.FlagSet {
	f := flag.NewFlagSet("pool", flag.ContinueOnError)
	f.IntVar(&s.Pool, "size", 20, "")
	f.IntVar(&s.Instances, "instances", 1, "")
	f.Func("neighbours", "", schedule(&opts.Neighbours, number))
	f.BoolVar(&opts.Pgx, "pgx", false, "")
	f.DurationVar(&s.Window.From, "from", sec, "")
	f.DurationVar(&s.Window.Until, "until", 4*sec, "")
	f.DurationVar(&s.Lock.From, "lock", sec, "")
	f.DurationVar(&s.Lock.Until, "unlock", time.Hour, "")
	return f
}

func streamFlags(st *scenario.Stream) *flag.FlagSet {
	f := flag.NewFlagSet("stream", flag.ContinueOnError)
	f.Func("rate", "", schedule(&st.Rate, number))
	f.Func("hold", "", schedule(&st.Hold, time.ParseDuration))
	f.Func("work", "", choice(&st.Work, map[string]scenario.Work{"locked": scenario.Locked, "row": scenario.HotRow, "cpu": scenario.CPU}))
	f.Func("key", "", choice(&st.Key, map[string]scenario.Key{"any": scenario.AnyKey, "one": scenario.OneKey}))
	f.DurationVar(&st.Deadline, "deadline", 500*ms, "")
	f.DurationVar(&st.Timeout, "timeout", 0, "")
	f.IntVar(&st.Site, "site", st.Site, "")
	f.IntVar(&st.Sites, "sites", 1, "")
	f.IntVar(&st.SQL, "sql", 0, "")
	f.IntVar(&st.Workers, "workers", 0, "")
	f.StringVar(&st.Class, "class", "", "")
	f.StringVar(&st.Tenant, "tenant", "", "")
	f.BoolVar(&st.NoContext, "no-context", false, "")
	f.BoolVar(&st.Lookup, "lookup", false, "")
	return f
}

func number(text string) (float64, error) { return strconv.ParseFloat(text, 64) }

func schedule[V float64 | time.Duration](to *scenario.Schedule[V], parse func(string) (V, error)) func(string) error {
	return func(text string) error {
		for step := range strings.SplitSeq(text, ",") {
			from, value, later := strings.Cut(step, ":")
			if !later {
				from, value = "0s", step
			}
			at, badTime := time.ParseDuration(from)
			v, badValue := parse(value)
			if *to = to.Then(at, v); badTime != nil || badValue != nil {
				return cmp.Or(badTime, badValue)
			}
		}
		return nil
	}
}

func choice[V scenario.Work | scenario.Key](to *V, from map[string]V) func(string) error {
	return func(name string) error {
		var ok bool
		if *to, ok = from[name]; !ok {
			return fmt.Errorf("no such value as %q", name)
		}
		return nil
	}
}
