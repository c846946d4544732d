package scenario

// ReadSurge returns the scenario for pgxgate's Reads. It is not among [All], since
// only that handle can serve it: a plain pool of 8 makes under 7,000 such round trips a second.
func ReadSurge() Scenario {
	return Scenario{
		Name: "read-surge", About: "Short reads from a server 1 ms away jump to three times what the pool can carry.",
		Pool: 8, RoundTrip: ms, Reads: true, Window: Span{change, change + 3*sec}, Tail: 500 * ms,
		Streams: []Stream{{Name: "reads", Work: PointRead, Rate: Steady(3000.0).Then(change, 20_000), Hold: Steady(ms), Deadline: 500 * ms}},
		Targets: []Target{served("reads", 1)},
	}
}
