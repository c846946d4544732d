package drill

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
)

// meter shows progress: a line that is redrawn on a terminal, and a line for
// each run anywhere else.
type meter struct {
	w io.Writer
	// width is the terminal's, and zero if w is none.
	width      int
	done, runs int
	drawn      int
}

func newMeter(w io.Writer, runs int) *meter {
	m := &meter{w: w, runs: runs}
	if f, ok := w.(*os.File); ok {
		m.width, _, _ = term.GetSize(int(f.Fd()))
	}
	return m
}

// start announces a run, and returns what watches it.
func (m *meter) start(s scenario.Scenario, pool string) func(load.Progress) {
	m.done++
	title := fmt.Sprintf("[%d/%d] %s through %s", m.done, m.runs, s.Name, pool)
	if m.width <= 0 {
		fmt.Fprintln(m.w, title)
		return nil
	}
	m.draw(title)
	return func(p load.Progress) {
		const cells = 20
		full := min(int(cells*p.Elapsed/s.Window.Until), cells)
		lately := p.Recorder.Over("", scenario.Span{From: max(p.Elapsed-time.Second/2, 0), Until: p.Elapsed})
		m.draw(fmt.Sprintf("%s [%s%s] %s on time", title, strings.Repeat("#", full), strings.Repeat(".", cells-full), scenario.Goodput.Format(lately.Goodput)))
	}
}

// draw keeps the line from wrapping, since only its last row could be redrawn.
func (m *meter) draw(line string) {
	line = line[:min(len(line), m.width-1)]
	fmt.Fprintf(m.w, "\r%-*s", m.drawn, line)
	m.drawn = len(line)
}

func (m *meter) clear() {
	if m.drawn > 0 {
		m.draw("")
		fmt.Fprint(m.w, "\r")
	}
}
