package diagnosis

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/poolgate/poolgate/internal/gate"
)

// A sentence has at most this many characters of a statement.
const statementShown = 120

// Round writes d with about two digits, such as "1.4s" or "35ms".
func Round(d time.Duration) string {
	unit := time.Microsecond
	for unit < time.Second && d.Abs() >= 100*unit {
		unit *= 10
	}
	return d.Round(unit).String()
}

func count(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprintf("%d %s", n, many)
}

func session(b *gate.Blocker) string {
	about := slices.DeleteFunc([]string{b.User, b.Application, b.State}, func(s string) bool { return s == "" })
	if len(about) == 0 {
		return fmt.Sprintf("session %d", b.ID)
	}
	return fmt.Sprintf("session %d (%s)", b.ID, strings.Join(about, ", "))
}

func (e *exam) inUse() string { return fmt.Sprintf("%d of %d connections in use", e.Running, e.Limit) }

// cost returns the sentences on what callers suffer, each after a space.
func (e *exam) cost() (text string) {
	if e.queued && e.Waiting > 0 {
		text = fmt.Sprintf(" Now %s waiting, for up to %s.", count(e.Waiting, "call is", "calls are"), Round(e.longestWait))
	}
	tell := func(calls uint64, what string) {
		if rate := float64(calls) / max(e.Window, time.Millisecond).Seconds(); rate >= 1.5 {
			text += fmt.Sprintf(" Each second, %.0f calls %s.", rate, what)
		} else if calls > 0 {
			text += fmt.Sprintf(" A few calls %s.", what)
		}
	}
	if e.refused > 0 {
		tell(sum(e.all.Refused[:]), "are refused")
		tell(sum(e.all.WouldRefuse[:]), "would be refused")
	}
	if e.harmed {
		tell(failed(&e.all), "time out or are cut short")
	}
	return text
}

// No limit helps work that waits for a lock.
const unlessLocked = "Unless poolgate doctor finds a lock to free, "

// contain is the advice for statements that do not end. A cap alone frees no connection,
// and after a cancel alone the next calls would take them again.
func (e *exam) contain(op *gate.OperationVitals) string {
	return fmt.Sprintf("cap it and, if its work may be lost, take its connections back: %s, then %s.", e.capCommand(op), e.command("cancel", op.Name))
}

func (e *exam) capCommand(op *gate.OperationVitals) string {
	return e.enforced() + e.command("cap-operation", op.Name, fmt.Sprint((e.Limit+9)/10))
}

var plainWord = regexp.MustCompile(`^[\w.:@/-]*$`)

// ShellWord quotes a name, which anyone may have chosen, for a command that people paste.
func ShellWord(name string) string {
	if plainWord.MatchString(name) {
		return name
	}
	// Some shells read a backslash within single quotes too.
	return "'" + strings.NewReplacer(`'`, `'\''`, `\`, `'\\'`).Replace(name) + "'"
}

// enforced is the step that must come before a cap or a cancel.
func (e *exam) enforced() string {
	if e.Enforce {
		return ""
	}
	return e.command("mode", "enforce") + ", then "
}

func (e *exam) cancelCommand(operation string) string {
	return e.enforced() + e.command("cancel", operation)
}

// command returns a line of poolgate ctl that is safe to paste into a shell.
func (e *exam) command(verb string, args ...string) string {
	words := []string{"poolgate", "ctl", verb, "-m", "incident"}
	if e.Pool != "" {
		words = append(words, "--pool", e.Pool)
	}
	if strings.HasPrefix(args[0], "-") {
		words = append(words, "--")
	}
	words = append(words, args...)
	for i, word := range words {
		words[i] = ShellWord(word)
	}
	return "`" + strings.Join(words, " ") + "`"
}
