package inspect

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"path"
	"regexp"
	"strings"
	"text/tabwriter"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
)

// Table lines up cells in columns, and keeps their text from acting on a terminal.
func Table(rows [][]string) []string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, cells := range rows {
		for i, cell := range cells {
			cells[i] = adminclient.Printable(cell)
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	_ = w.Flush() // a Builder does not fail
	var lines []string
	for line := range strings.Lines(text.String()) {
		lines = append(lines, strings.TrimRight(line, " \n"))
	}
	return lines
}

// Bullets makes a printable list.
func Bullets(items []string) []string {
	lines := make([]string, len(items))
	for i, item := range items {
		lines[i] = "  - " + adminclient.Printable(item)
	}
	return lines
}

// Terminals obey these too, and encoding/json leaves them as they are.
var laterControls = regexp.MustCompile(`[\x{7f}-\x{9f}]`)

// WriteJSON writes a report as the commands' --json does, on one line if indent is empty.
func WriteJSON[Report any](w io.Writer, report Report, indent string) error {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(report); err != nil {
		return err
	}
	_, err := io.WriteString(w, laterControls.ReplaceAllStringFunc(text.String(), func(control string) string {
		return fmt.Sprintf(`\u%04x`, []rune(control)[0])
	}))
	return err
}

// Count returns "1 session" or "3 sessions".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// Rate returns a figure with a decimal only where it matters.
func Rate(f float64) string {
	if f >= 0.05 && f < 9.95 {
		return fmt.Sprintf("%.1f", f)
	}
	return fmt.Sprintf("%.0f", f)
}

// Source names the program that a backend serves, as well as the server can.
func (b *Backend) Source() string {
	switch {
	case b.Internal != "":
		return b.Internal
	case b.User == "":
		return "a holder that cannot be seen"
	case b.State == Hidden:
		return strings.TrimSpace(b.User + " " + b.Application)
	}
	return strings.TrimSpace(b.User + "@" + Host(b.Client) + " " + b.Application)
}

// Owner names the instance and call site that hold a backend, or else its source.
func (b *Backend) Owner() string {
	h := b.Holder
	if h == nil {
		return b.Source()
	}
	function, file, _ := strings.Cut(h.Site, " ")
	owner := fmt.Sprintf("%s %s %s [%s]", h.Instance, path.Base(strings.Trim(file, "()")), function, h.Class)
	if h.Probable {
		return "probably " + owner
	}
	return owner
}

// Doing returns a backend's state and how long it has lasted.
func (b *Backend) Doing() string {
	if b.State == Hidden {
		return string(b.State)
	}
	doing := fmt.Sprint(b.State, " ", b.InState)
	if b.Wait != "" {
		doing += " (" + b.Wait + ")"
	}
	return doing
}

func (b *Backend) String() string {
	return strings.TrimSuffix(b.Heading()+": "+cmp.Or(b.Query, b.Unseen), ": ")
}

// Heading is a backend's line without its statement.
func (b *Backend) Heading() string {
	if b.Unseen != "" {
		return b.Source()
	}
	heading := fmt.Sprintf("%s %s, %s", cmp.Or(b.Ref, fmt.Sprint(b.ID)), b.Doing(), b.Owner())
	if b.Database != "" {
		heading += " in " + b.Database
	}
	return heading
}

// Tree draws the roots, each with at most width waiters beneath any backend.
// describe gives a backend's text and is told its indent, which is zero for a root.
func Tree(roots []*Lock, width int, describe func(b *Backend, indent int) string) (lines []string) {
	const deepest = 8
	var draw func(node *Lock, indent string, depth int)
	draw = func(node *Lock, indent string, depth int) {
		for i, w := range node.Waiters {
			if i == width || depth == deepest {
				lines = append(lines, fmt.Sprintf("%s└─ and %d more", indent, size(node.Waiters[i:])))
				return
			}
			branch, trunk := "├─ ", "│  "
			if i == len(node.Waiters)-1 {
				branch, trunk = "└─ ", "   "
			}
			lines = append(lines, indent+branch+adminclient.Printable(describe(w.Backend, 3*(depth+1))))
			draw(w, indent+trunk, depth+1)
		}
	}
	for _, root := range roots {
		note := ""
		if root.Cycle {
			note = ", deadlocked"
		}
		lines = append(lines, adminclient.Printable(fmt.Sprintf("blocks %d%s: %s", root.Blocks, note, describe(root.Backend, 0))))
		draw(root, "", 0)
	}
	return lines
}

// InFull describes a backend for [Tree].
func InFull(b *Backend, _ int) string { return b.String() }

func size(nodes []*Lock) int {
	n := len(nodes)
	for _, node := range nodes {
		n += size(node.Waiters)
	}
	return n
}
