package diagnosis

import (
	"log/slog"
	"time"

	"github.com/poolgate/poolgate/internal/gate"
)

const (
	// Trouble must show in this many looks in a row, a second apart. One may fall just after a pause of the whole process.
	looksToStart = 2
	// A new cause must show in this many, and the end of the trouble in this many.
	looksToChange, looksToEnd = 3, 5
	// Warnings come in a burst of this many, and then one at this interval.
	warnBurst, warnEvery = 3, time.Minute
)

// Log writes a line when trouble starts or changes its cause, and one when it ends.
// The zero value is ready to use.
type Log struct {
	seen, logged   cause // zero for no trouble
	same, troubled int   // looks in a row
	began          time.Time
	debt           time.Time // each warning moves it warnEvery further ahead of now
}

type cause struct {
	kind      Kind
	operation string
}

// Look is a [gate.Watcher].
func (l *Log) Look(v *gate.Vitals, log *slog.Logger) (again bool) {
	d, now := Of(v), time.Now()
	var seen cause
	if l.troubled++; d.Alarming() {
		seen = cause{d.Kind, d.Operation}
	} else {
		l.troubled = 0
	}
	if l.same++; seen != l.seen {
		l.seen, l.same = seen, 1
	}
	switch quiet := l.logged == (cause{}); {
	case seen == l.logged || d.Kind == Draining:
	case l.troubled == 0:
		if l.same >= looksToEnd {
			log.Info("poolgate: the trouble is over", "lasted", now.Sub(l.began).Round(time.Second), "now", d.Sentence)
			l.logged = cause{}
		}
	case l.debt.Sub(now) > (warnBurst-1)*warnEvery:
	case quiet && l.troubled >= looksToStart, l.same >= looksToChange:
		if quiet {
			l.began = now
		}
		l.logged, l.debt = seen, now.Add(max(0, l.debt.Sub(now))+warnEvery)
		log.Warn("poolgate: in trouble", "kind", string(d.Kind), "operation", d.Operation, "diagnosis", d.Sentence, "next", d.Next)
	}
	return l.troubled > 0 || l.logged != (cause{}) && d.Kind != Draining
}
