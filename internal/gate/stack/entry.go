package stack

import (
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
)

// Entry is the kind of method by which a caller entered a *sql.DB or a pgxpool.
// Neither tells its driver or its hooks, so it is read from the names of their
// exported methods on the stack.
type Entry uint8

// The kinds of entry.
const (
	NoEntry Entry = iota // the pool's own goroutine, or no pool at all
	Call                 // one statement on the pool
	Prepare              // DB.Prepare
	Stmt                 // the use of a sql.Stmt that exists already
	Pin                  // DB.Conn or Pool.Acquire
	Held                 // any other: one that begins a transaction, or works on a held connection
)

// Lone reports whether a connection taken by this entry goes back after one statement.
func (e Entry) Lone() bool { return e == Call || e == Prepare || e == Stmt }

// entryOf finds the outermost method of a pool below the user's code, and counts
// the frames up to and including it.
func entryOf(frames []runtime.Frame) (entry Entry, inside int) {
	for i, f := range frames {
		if !isPlumbing(f) && !isOurLibrary(f) {
			break
		}
		method, ok := strings.CutPrefix(f.Function, "database/sql.(*")
		if !ok {
			method, ok = strings.CutPrefix(f.Function, "github.com/jackc/pgx/v5/pgxpool.(*")
		}
		if receiver, name, _ := strings.Cut(method, ")."); ok && name != "" && name[0] <= 'Z' && !strings.Contains(name, ".") {
			entry, inside = entryBy(receiver, strings.TrimSuffix(name, "Context")), i+1
		}
	}
	return entry, inside
}

func entryBy(receiver, method string) Entry {
	switch {
	case receiver == "Stmt", method == "Stmt":
		return Stmt
	case receiver != "DB" && receiver != "Pool", strings.HasPrefix(method, "Begin"):
		return Held
	case method == "Prepare":
		return Prepare
	case method == "Conn", strings.HasPrefix(method, "Acquire"):
		return Pin
	}
	return Call
}

const maxEntries = 8192

var (
	entries    sync.Map // fingerprint to Entry
	entryCount atomic.Int32
)

// Entered returns the Entry of the running call.
func Entered() Entry {
	fingerprint := Fingerprint()
	if known, ok := entries.Load(fingerprint); ok {
		return known.(Entry)
	}
	if entryCount.Add(1)%maxEntries == 0 {
		entries.Clear()
	}
	entry := Resolve().Entry
	entries.Store(fingerprint, entry)
	return entry
}
