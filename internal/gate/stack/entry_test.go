package stack

import (
	"runtime"
	"testing"
)

func TestEntryIsTheOutermostMethodOfThePoolBeforeTheUsersCode(t *testing.T) {
	const sql, pgx = "database/sql.", "github.com/jackc/pgx/v5/pgxpool."
	for want, stacks := range map[Entry][][]string{
		NoEntry: {{sql + "(*DB).openNewConnection", sql + "(*DB).connectionOpener", "runtime.goexit"}},
		Call:    {{pgx + "(*Pool).Acquire", pgx + "(*Pool).Exec", "main.f", pgx + "(*Pool).AcquireFunc"}, {sql + "(*DB).QueryContext.func1", sql + "(*DB).QueryRow"}},
		Prepare: {{sql + "(*DB).PrepareContext", sql + "(*DB).Prepare"}},
		Stmt:    {{sql + "(*Stmt).ExecContext"}, {sql + "(*Tx).StmtContext"}},
		Pin:     {{sql + "(*DB).Conn.func1", sql + "(*DB).retry", sql + "(*DB).Conn"}, {pgx + "(*Pool).Acquire", pgx + "(*Pool).AcquireFunc"}},
		Held:    {{pgx + "(*Pool).Acquire", pgx + "(*Pool).BeginTx"}, {sql + "(*Tx).PrepareContext"}},
	} {
		for _, names := range stacks {
			var frames []runtime.Frame
			for _, name := range names {
				frames = append(frames, runtime.Frame{Function: name})
			}
			if got, _ := entryOf(frames); got != want {
				t.Errorf("%v: got %d; want %d", names, got, want)
			}
		}
	}
}
