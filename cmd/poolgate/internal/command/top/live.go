package top

import (
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"
)

const (
	// The alternate screen, with no cursor and no wrapping, and back.
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l"
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
	// Windows has no signal for a change of size.
	sizePeriod = 200 * time.Millisecond
	sideways   = 20
)

// screen is what a terminal shows, and where its user has scrolled to.
type screen struct {
	view          *view
	width, height int
	down, right   int
	frozen, idle  bool
}

func live(ctx context.Context, keyboard, out *os.File, f *feed, first *view, idle bool) error {
	saved, err := term.MakeRaw(int(keyboard.Fd()))
	if err != nil {
		return fmt.Errorf("setting up the terminal (--once needs none): %w", err)
	}
	defer func() { _ = term.Restore(int(keyboard.Fd()), saved) }() // it fails only if the terminal is gone
	fmt.Fprint(out, enterScreen)
	defer fmt.Fprint(out, leaveScreen)

	var sampling sync.WaitGroup
	defer sampling.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	views, keys := make(chan *view), make(chan string)
	sampling.Go(func() {
		for v := f.next(ctx); v != nil; v = f.next(ctx) {
			select {
			case views <- v:
			case <-ctx.Done():
			}
		}
	})
	go readKeys(ctx, keyboard, keys) // its last read ends with the process

	s, shown := &screen{view: first, idle: idle}, ""
	for resize := time.Tick(sizePeriod); ; {
		if s.width, s.height, err = term.GetSize(int(out.Fd())); err != nil || s.width == 0 || s.height == 0 {
			s.width, s.height = 80, 24
		}
		if frame := s.frame(); frame != shown {
			if _, err := io.WriteString(out, frame); err != nil {
				return err
			}
			shown = frame
		}
		select {
		case <-ctx.Done():
			return nil
		case <-resize:
		case v := <-views:
			if !s.frozen {
				s.view = v
			}
		case key, ok := <-keys:
			if !ok || !s.press(key) {
				return nil
			}
		}
	}
}

var keystroke = regexp.MustCompile(`(?s)\x1b[\[O][\d;]*.|.`)

func readKeys(ctx context.Context, keyboard io.Reader, keys chan<- string) {
	defer close(keys)
	for buffer := make([]byte, 256); ; {
		n, err := keyboard.Read(buffer)
		if err != nil {
			return
		}
		for _, key := range keystroke.FindAllString(string(buffer[:n]), -1) {
			select {
			case keys <- strings.Replace(key, "\x1bO", "\x1b[", 1):
			case <-ctx.Done():
				return
			}
		}
	}
}

// press returns false for a key that quits.
func (s *screen) press(key string) bool {
	switch key {
	case "q", "Q", "\x03", "\x04":
		return false
	case " ":
		s.frozen = !s.frozen
	case "i":
		s.idle = !s.idle
	case "j", "\x1b[B":
		s.down++
	case "k", "\x1b[A":
		s.down--
	case "\x1b[6~":
		s.down += s.height - 2
	case "\x1b[5~":
		s.down -= s.height - 2
	case "l", "\x1b[C":
		s.right += sideways
	case "h", "\x1b[D":
		s.right = max(0, s.right-sideways)
	case "g", "\x1b[H", "\x1b[1~":
		s.down, s.right = 0, 0
	}
	return true
}

// frame returns what redraws the whole terminal in place.
func (s *screen) frame() string {
	body := s.view.lines(layout{
		instances: max(2, s.height/6), unseen: 3, roots: max(2, s.height/12), waiters: 3, width: s.width, idle: s.idle,
	})
	room := max(0, s.height-1)
	s.down = max(0, min(s.down, len(body)-room))
	title := s.view.title()
	if s.frozen {
		title += "  FROZEN"
	}
	if len(body) > room {
		title += fmt.Sprintf("  %d-%d/%d", s.down+1, s.down+room, len(body))
	}
	title += "  [q]uit [space]freeze [i]dle [arrows]"

	var frame strings.Builder
	draw := func(row int, text string, st style) {
		if os.Getenv("NO_COLOR") != "" && (st == alarm || st == caution) {
			st = plain
		}
		fmt.Fprintf(&frame, "\x1b[%d;1H\x1b[2K\x1b[%sm%.*s\x1b[m", row, st, s.width, text)
	}
	draw(1, fmt.Sprintf("%-*s", s.width, title), bar)
	for i := range room {
		var l line
		if s.down+i < len(body) {
			l = body[s.down+i]
		}
		runes := []rune(l.text)
		draw(i+2, string(runes[min(s.right, len(runes)):]), l.style)
	}
	return frame.String()
}
