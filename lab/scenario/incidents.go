package scenario

// duringTrouble is the window of an incident: it counts from the first moment.
var duringTrouble = Span{change, change + 5*sec}

// incidents returns overload as applications meet it: with many call sites or
// only one, and often with no deadline.
func incidents() []Scenario {
	lock := Span{change, change + 7*sec}
	surge := Stream{Name: "web", Rate: Steady(500.0).Then(change, 2000), Hold: Steady(20 * ms), Deadline: 500 * ms}
	longTimeout := surge
	longTimeout.Timeout = 30 * sec
	surgeTargets := func() []Target {
		return []Target{atLeast("web", Goodput, 0.9).times(Best), atMost("web", Errors, 0).mandatory()}
	}
	all := []Scenario{{
		Name: "no-context-lock", About: "One call site blocks on a locked table, and no caller has a context.",
		Pool: 20, Lock: lock, Window: duringTrouble, Tail: 500 * ms,
		Streams: noContext(open("web", 0, 800, 5*ms, 0), locked("locked", 1, 1, 80)),
		Targets: []Target{served("web", 0.99)},
	}, {
		Name: "table-lock", About: "Forty call sites block on a locked table, beside quick web requests.",
		Pool: 20, Lock: lock, Window: duringTrouble, Tail: 2 * sec,
		Streams: []Stream{open("web", 0, 600, 5*ms, 2*sec), locked("locked", 1, 40, 400)},
		Targets: []Target{served("web", 0.98)},
	}, {
		Name: "table-lock-no-context", About: "Forty call sites block on a locked table, and no caller has a context.",
		Pool: 20, Lock: lock, Window: duringTrouble, Tail: 500 * ms,
		Streams: noContext(open("web", 0, 600, 5*ms, 0), locked("locked", 1, 40, 400)),
		Targets: []Target{served("web", 0.98)},
	}, {
		Name: "table-lock-rare", About: "Forty call sites block on a locked table, and a rare, healthy one must be served too.",
		Pool: 20, Lock: lock, Window: duringTrouble, Tail: 2 * sec,
		Streams: []Stream{open("web", 0, 600, 5*ms, 2*sec), locked("locked", 1, 40, 400), open("rare", 41, 2, 5*ms, 2*sec)},
		Targets: []Target{served("web", 0.98), served("rare", 0.98)},
	}, {
		Name: "rare-sites", About: "Call sites too rare to be known block on a locked table, and no caller has a context.",
		Pool: 8, Lock: lock, Window: duringTrouble, Tail: 500 * ms,
		Streams: noContext(open("web", 0, 100, 5*ms, 0), locked("locked", 1, 1, 20), locked("rare", 2, 40, 2)),
		Targets: []Target{served("web", 0.98)},
	}, {
		Name: "onset", About: "The first two seconds after a busy report goes from 10 ms to 2 s.",
		Pool: 20, Window: Span{change, change + 2*sec}, Tail: 500 * ms,
		Streams: []Stream{web(), {Name: "report", Site: 1, Rate: Steady(1000.0), Hold: Steady(10*ms).Then(change, 2*sec), Deadline: 3 * sec}},
		Targets: []Target{served("web", 0.8)},
	}, {
		Name: "one-site", About: "All SQL goes through one call stack, and one statement turns slow.",
		Pool: 20, Window: duringTrouble, Tail: sec,
		Streams: []Stream{open("quick", 0, 1000, 10*ms, sec), {Name: "slow", SQL: 1, Rate: Steady(100.0), Hold: Steady(10*ms).Then(change, 800*ms), Deadline: sec}},
		Targets: []Target{served("quick", 0.98), atLeast("slow", Goodput, 3)},
	},
		hotKey("hot-key", "One UPDATE serves every account, and one account turns busy.", Stream{}),
		hotKey("hot-key-tx", "One account turns busy, and each UPDATE runs inside BEGIN and COMMIT.", Stream{InTx: true}),
		hotKey("hot-key-inline", "One account turns busy, and its key is written into the SQL.", Stream{Inline: true}),
		{
			Name: "whale", About: "One statement takes 8 ms for most customers and 700 ms for one.",
			Pool: 20, Window: duringTrouble, Tail: sec,
			Streams: []Stream{
				{Name: "others", Key: AnyKey, Rate: Steady(1000.0), Hold: Steady(8 * ms), Spread: Fixed, Deadline: sec},
				{Name: "whale", Key: OneKey, Rate: Steady(0.0).Then(change, 100), Hold: Steady(700 * ms), Spread: Fixed, Deadline: sec},
			},
			Targets: []Target{served("others", 0.98), atLeast("whale", Goodput, 3)},
		}, {
			Name: "no-context-surge", About: "Traffic jumps to twice what the database can serve, and no caller has a context.",
			Pool: 20, Window: duringTrouble, Tail: 500 * ms,
			Streams: noContext(surge), Targets: surgeTargets(),
		}, {
			Name: "long-timeout-surge", About: "Traffic jumps to twice what the database can serve, from callers with 30 s timeouts.",
			Pool: 20, Window: duringTrouble, Tail: 500 * ms,
			Streams: []Stream{longTimeout}, Targets: surgeTargets(),
		}, {
			Name: "auth-first", About: "A surge of requests that each start with a quick lookup.",
			Pool: 20, Window: afterChange, Tail: sec,
			Streams: []Stream{{Name: "web", Lookup: true, Rate: Steady(100.0).Then(change, 600), Hold: Steady(100 * ms), Deadline: sec}},
			Targets: []Target{atLeast("web", Goodput, 0.95).times(Best), atMost("web", P99, 1.25).times(Best)},
		}, {
			Name: "many-instances", About: "Eight instances that know nothing of each other saturate one server.",
			Pool: 20, Instances: 8, HandLimit: 4, Window: Span{8 * sec, 14 * sec}, Tail: 400 * ms,
			Streams: []Stream{{Name: "hash", Work: CPU, Rate: Steady(50.0).Then(2*sec, 800), Hold: Steady(6 * ms), Spread: Fixed, Deadline: 400 * ms}},
			Targets: []Target{atLeast("hash", Goodput, 0.9).times(ByHand)},
		},
	}
	for i := range all {
		all[i].Incident = true
	}
	return all
}

func locked(name string, site, sites int, rate float64) Stream {
	return Stream{Name: name, Site: site, Sites: sites, Work: Locked, Rate: Steady(rate), Hold: Steady(5 * ms), Deadline: 2 * sec}
}

// noContext takes the streams' contexts away, and judges them by half a second.
func noContext(streams ...Stream) []Stream {
	for i := range streams {
		streams[i].NoContext, streams[i].Deadline = true, 500*ms
	}
	return streams
}

// hotKey returns a scenario whose two streams send their UPDATE as st does.
func hotKey(name, about string, st Stream) Scenario {
	st.Work, st.Hold, st.Spread, st.Deadline = HotRow, Steady(8*ms), Fixed, 500*ms
	others, hot := st, st
	others.Name, others.Key, others.Rate = "others", AnyKey, Steady(1000.0)
	hot.Name, hot.Key, hot.Rate = "hot", OneKey, Steady(10.0).Then(change, 400)
	return Scenario{
		Name: name, About: about, Pool: 20, Window: duringTrouble, Tail: 500 * ms,
		Streams: []Stream{others, hot},
		Targets: []Target{served("others", 0.98), atLeast("hot", Goodput, 95).perStream()},
	}
}
