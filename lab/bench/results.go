package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/poolgate/poolgate/lab/scenario"
)

const defaultResults = "results.jsonl"

// record is one line of a results file. Exactly one of its pointers is set.
type record struct {
	Setting string        `json:"setting"`
	Run     *runRecord    `json:"run,omitempty"`
	Cost    *costRecord   `json:"cost,omitempty"`
	Shared  *sharedRecord `json:"shared,omitempty"`
}

// runKey identifies one run of a scenario.
type runKey struct {
	Database  database       `json:"database"`
	Scale     scenario.Scale `json:"scale,omitzero"`
	Scenario  string         `json:"scenario"`
	Contender string         `json:"contender"`
	Learn     time.Duration  `json:"learn_ns,omitempty"`
	Seed      uint64         `json:"seed"`
}

type runRecord struct {
	runKey
	Figures scenario.Figures `json:"figures"`
	Lag     time.Duration    `json:"lag_ns"`
	Error   string           `json:"first_error,omitempty"`
}

// results is the content of a results file.
type results []record

// readResults treats a missing file as an empty one.
func readResults(path string) (results, error) {
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var all results
	for i, line := range strings.Split(string(data), "\n") {
		if strings.TrimSpace(line) == "" {
			continue
		}
		var r record
		if err := json.Unmarshal([]byte(line), &r); err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, i+1, err)
		}
		all = append(all, r)
	}
	return all, nil
}

// appendTo adds the record to a results file, or does nothing if path is empty.
func (r record) appendTo(path string) error {
	if path == "" {
		return nil
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(f).Encode(r), f.Close())
}

// writeTo replaces a results file.
func (all results) writeTo(path string) error {
	var lines bytes.Buffer
	for _, r := range all {
		if err := json.NewEncoder(&lines).Encode(r); err != nil {
			return err
		}
	}
	if err := os.WriteFile(path+".new", lines.Bytes(), 0o644); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func (all results) has(key runKey) bool {
	return slices.ContainsFunc(all, func(r record) bool { return r.Run != nil && r.Run.runKey == key })
}

// entry is a contender's runs of one scenario.
type entry struct {
	contender
	learn time.Duration
	runs  []scenario.Figures
	// median sums the runs up.
	median scenario.Figures
}

func (e entry) label() string {
	if e.learn > 0 {
		return fmt.Sprintf("%s, %s later", e.Name, scenario.Duration(e.learn))
	}
	return e.Name
}

// field is everyone's runs of one scenario, in the order of contenders.
type field []entry

func (all results) field(on database, scale scenario.Scale, name string) field {
	var f field
	for _, c := range contenders {
		runs := map[time.Duration][]scenario.Figures{}
		for _, r := range all {
			if run := r.Run; run != nil && run.Database == on && run.Scale == scale && run.Scenario == name && run.Contender == c.id {
				runs[run.Learn] = append(runs[run.Learn], run.Figures)
			}
		}
		for _, learn := range slices.Sorted(maps.Keys(runs)) {
			f = append(f, entry{c, learn, runs[learn], medianFigures(runs[learn])})
		}
	}
	return f
}

// rivalsOf returns what a gated contender is judged against. Rivals tuned to the
// scenario set bounds only where the target is to match the best: the others ask
// for several times what an untuned rival does.
func (f field) rivalsOf(gated contender, s scenario.Scenario, starved bool) scenario.Rivals {
	var r scenario.Rivals
	for _, e := range f {
		if e.gated() || e.group == tunedByHand && !s.Incident && !starved {
			continue
		}
		r.All = append(r.All, e.median)
		switch e.id {
		case idPgxpool:
			r.Pgx = &e.median
		case idSQL:
			r.SQL = &e.median
		case idByHand:
			r.ByHand = &e.median
		}
		if e.id == gated.plain {
			r.Same = &e.median
		}
	}
	return r
}

// medianFigures takes the median of each figure, except that the peak of
// backends is the highest: the cap must hold in every run.
func medianFigures(runs []scenario.Figures) scenario.Figures {
	m := scenario.Figures{Total: medianStream(runs, ""), Dials: median(runs, func(f scenario.Figures) int { return f.Dials })}
	for _, s := range runs[0].Streams {
		m.Streams = append(m.Streams, medianStream(runs, s.Name))
	}
	for _, f := range runs {
		m.PeakBackends = max(m.PeakBackends, f.PeakBackends)
	}
	return m
}

func medianStream(runs []scenario.Figures, name string) scenario.StreamFigures {
	// Counts come whole from the middle run, or the worse of the middle two.
	// Medians of each count could add up to no failure when every run had one.
	middle := func(badness func(scenario.Figures) float64) scenario.StreamFigures {
		sorted := slices.SortedFunc(slices.Values(runs), func(a, b scenario.Figures) int { return cmp.Compare(badness(a), badness(b)) })
		return sorted[len(sorted)/2].Stream(name)
	}
	m := middle(func(f scenario.Figures) float64 { return -scenario.ServedShare.Of(f, name) })
	halfDone := middle(func(f scenario.Figures) float64 { return scenario.HalfDone.Of(f, name) })
	m.Started, m.HalfDone = halfDone.Started, halfDone.HalfDone
	m.Errors = middle(func(f scenario.Figures) float64 { return scenario.Errors.Of(f, name) }).Errors
	m.Goodput = median(runs, func(f scenario.Figures) float64 { return f.Stream(name).Goodput })
	m.UsefulBusy = median(runs, func(f scenario.Figures) float64 { return f.Stream(name).UsefulBusy })
	m.P50 = median(runs, func(f scenario.Figures) time.Duration { return f.Stream(name).P50 })
	m.P99 = median(runs, func(f scenario.Figures) time.Duration { return f.Stream(name).P99 })
	m.RefusalP50 = median(runs, func(f scenario.Figures) time.Duration { return f.Stream(name).RefusalP50 })
	m.RefusalP99 = median(runs, func(f scenario.Figures) time.Duration { return f.Stream(name).RefusalP99 })
	return m
}

func median[T any, V int | float64 | time.Duration](items []T, value func(T) V) V {
	values := make([]V, len(items))
	for i, item := range items {
		values[i] = value(item)
	}
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}
