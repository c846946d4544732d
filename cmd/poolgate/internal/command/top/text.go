package top

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
)

// style is the parameter of a terminal's colour sequence.
type style string

const (
	plain   style = ""
	heading style = "1"
	faint   style = "2"
	bar     style = "7"
	alarm   style = "31"
	caution style = "33"
)

type line struct {
	text  string
	style style
}

// layout bounds the parts of a view that could push the rest off the screen.
type layout struct {
	instances, unseen, roots, waiters, width int
	idle                                     bool
}

func (v *view) print(w io.Writer, idle bool) error {
	var text strings.Builder
	fmt.Fprintln(&text, v.title())
	for _, l := range v.lines(layout{math.MaxInt, math.MaxInt, math.MaxInt, 10, math.MaxInt, idle}) {
		fmt.Fprintln(&text, l.text)
	}
	_, err := io.WriteString(w, text.String())
	return err
}

func (v *view) title() string {
	return fmt.Sprintf("poolgate top  %s  sampled in %v", v.Time.Format(time.TimeOnly), v.Took)
}

func (v *view) lines(l layout) []line {
	lines := v.layerLines(l)
	for i, text := range v.Unseen {
		if i == l.unseen {
			lines = append(lines, line{fmt.Sprintf("not seen: %d more, which --once lists", len(v.Unseen)-i), faint})
			break
		}
		lines = append(lines, line{"not seen: " + adminclient.Printable(text), faint})
	}
	for _, section := range [][]line{v.lockLines(l), v.backendLines(l), v.holderLines()} {
		if len(section) > 0 {
			lines = append(append(lines, line{}), section...)
		}
	}
	return lines
}

// table gathers rows with their styles beneath a heading.
type table struct {
	rows   [][]string
	styles []style
}

func (t *table) add(s style, cells ...string) {
	t.rows, t.styles = append(t.rows, cells), append(t.styles, s)
}

func (t *table) lines() (lines []line) {
	if len(t.rows) < 2 {
		return nil
	}
	for i, text := range inspect.Table(t.rows) {
		lines = append(lines, line{text, t.styles[i]})
	}
	return lines
}

func (v *view) layerLines(bounds layout) []line {
	layers := v.Layers
	instances := len(slices.DeleteFunc(slices.Clone(layers), func(l layer) bool { return l.Kind != instanceKind }))
	if instances-1 > bounds.instances {
		layers = slices.Concat(layers[:bounds.instances], []layer{sum(layers[bounds.instances:instances])}, layers[instances:])
	}
	rate := func(f *float64) string {
		if f == nil {
			return "-"
		}
		return inspect.Rate(*f)
	}
	var t table
	t.add(heading, "LAYER", "ADMITTED/S", "RUNNING", "WAITING", "REFUSED/S", "CONNS", "NAME", "")
	for _, l := range layers {
		s := plain
		if l.refused() > 0 {
			s = alarm
		} else if l.Waiting > 0 {
			s = caution
		}
		t.add(s, l.Kind, rate(l.Admitted), fmt.Sprint(l.Running), fmt.Sprint(l.Waiting), rate(l.Refused), fmt.Sprint(l.Connections, "/", l.Limit), l.Name, l.Note)
	}
	return t.lines()
}

func sum(instances []layer) layer {
	all := layer{Kind: instanceKind, Name: fmt.Sprint(len(instances), " others"), Admitted: new(0.0), Refused: new(0.0)}
	for _, l := range instances {
		*all.Admitted, *all.Refused = *all.Admitted+*l.Admitted, *all.Refused+*l.Refused
		all.Running, all.Waiting, all.Connections, all.Limit = all.Running+l.Running, all.Waiting+l.Waiting, all.Connections+l.Connections, all.Limit+l.Limit
	}
	return all
}

func (v *view) lockLines(l layout) (lines []line) {
	if len(v.Locks) == 0 {
		return nil
	}
	lines = append(lines, line{"LOCKS  " + inspect.Count(len(v.Locks), "root blocker"), heading})
	describe := inspect.InFull
	if l.width < roomy {
		describe = briefly(l.width)
	}
	for _, root := range v.Locks[:min(len(v.Locks), l.roots)] {
		at := len(lines)
		for _, text := range inspect.Tree([]*inspect.Lock{root}, l.waiters, describe) {
			lines = append(lines, line{text, plain})
		}
		lines[at].style = alarm
		if l.width < roomy {
			lines = slices.Insert(lines, at+1, l.beneath(cmp.Or(root.Query, root.Unseen), alarm)...)
		}
	}
	return lines
}

// beneath gives a statement a line of its own, if there is a statement.
func (l layout) beneath(statement string, s style) []line {
	if statement == "" {
		return nil
	}
	return []line{{statementIndent + adminclient.Printable(fit(statement, l.width-len(statementIndent))), s}}
}

var stateStyles = map[inspect.State]style{inspect.Locked: caution, inspect.Aborted: caution, inspect.Idle: faint, inspect.Hidden: faint}

func (v *view) backendLines(l layout) []line {
	listed := slices.DeleteFunc(slices.Clone(v.Backends), func(b *inspect.Backend) bool { return b.State == inspect.Idle && b.Holder == nil && !l.idle })
	idle, narrow := len(v.Backends)-len(listed), l.width < roomy
	var t table
	if t.add(heading, "BACKEND", "STATE", "FOR", "IN TX", "DATABASE", "HELD BY"); !narrow {
		t.rows[0] = append(t.rows[0], "STATEMENT")
	}
	for _, b := range listed {
		cells := []string{fmt.Sprint(b.ID), string(b.State), age(b.InState), age(b.InTx), clip(cmp.Or(b.Database, "-"), l.width/6+2)}
		wait := ""
		if b.Wait != "" {
			wait = "(" + b.Wait + ")"
		}
		if narrow {
			cells = append(cells, b.Owner()+" "+wait)
		} else {
			cells = append(cells, clip(b.Owner(), l.width/4), strings.TrimSpace(wait+" "+fit(b.Query, l.width/3)))
		}
		t.add(stateStyles[b.State], cells...)
	}
	var lines []line
	for i, row := range t.lines() {
		if lines = append(lines, row); narrow && i > 0 {
			lines = append(lines, l.beneath(listed[i-1].Query, row.style)...)
		}
	}
	if idle > 0 {
		lines = append(lines, line{inspect.Count(idle, "idle backend") + " not listed", faint})
	}
	return lines
}

func (v *view) holderLines() []line {
	var t table
	t.add(heading, "OTHER LEASES", "STATE", "FOR", "CLASS", "CALL SITE")
	for _, h := range v.Holders {
		state, s := string(h.State), plain
		if h.Leaked {
			state, s = state+", leaked", alarm
		}
		t.add(s, h.Instance, state, age(h.Age), string(h.Class), cmp.Or(h.Site, h.Operation))
	}
	return t.lines()
}

func age(s inspect.Seconds) string {
	if s == 0 {
		return "-"
	}
	return s.String()
}

func clip(text string, width int) string {
	if runes := []rune(text); len(runes) > width {
		return string(runes[:width-1]) + "…"
	}
	return text
}
