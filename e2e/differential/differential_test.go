package differential

import (
	"cmp"
	"database/sql"
	"flag"
	"fmt"
	"math/rand/v2"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
)

var (
	duration = flag.Duration("for", 0, "run on fresh seeds for this long, instead of on the fixed ones")
	replay   = flag.Uint64("seed", 0, "run only this seed")
	bothBare = flag.Bool("bare", false, "compare a bare pool with another, to test the test")
	without  = flag.String("without", "^$", "leave out the methods and scenes that match this regular expression")
	ignore   = flag.String("ignore", "^$", "erase what matches this regular expression from both transcripts, to see past a known difference")
	patience = flag.Duration("patience", 5*time.Second, "how long a pool may take to reach the expected state")
)

var fixedSeeds = []uint64{1, 2, 3, 4, 5, 6, 7, 8}

// A difference counts once it has shown in this many runs in a row, since even
// a bare pool has timers and goroutines that a busy machine reorders. A broken
// invariant counts at once.
const runs = 3

func TestGatedPoolMatchesBare(t *testing.T) {
	// Not t.Parallel, which would run only as many kinds at once as there are CPUs.
	var wg sync.WaitGroup
	for _, k := range kinds {
		wg.Go(func() { t.Run(k.name, func(t *testing.T) { explore(t, k) }) })
	}
	wg.Wait()
}

// explore runs programs on one kind of pool, and reports each distinct failure once.
func explore(t *testing.T, k *kind) {
	db := k.dialect.database(t)
	seen := map[string]int{}
	programs, beats, unrepeated := 0, 0, 0
	for seed := range k.seeds {
		programs++
		for run := 1; ; run++ {
			bare := play(t, k, db, seed, nil)
			beats += len(bare.transcript)
			last := bare
			if bare.failure == nil {
				last = play(t, k, db, seed, bare)
			}
			f := last.failure
			if f == nil {
				break
			}
			if seen[f.signature()] == 0 && !f.certain && run < runs {
				unrepeated++
				t.Logf("seed %d runs again after %s: got <%s>, want <%s>", seed, f.step, f.got, f.want)
				continue
			}
			unrepeated -= run - 1
			if seen[f.signature()]++; seen[f.signature()] == 1 {
				t.Errorf("seed %d: %s\nreplay: go test ./e2e/differential -run '/^%s$' -seed %d -without %q -ignore %q -bare=%t\n%s",
					seed, f.signature(), k.name, seed, *without, *ignore, *bothBare, last.report())
			}
			break
		}
	}
	t.Logf("%d programs, %d points compared, %d distinct failures, %d differences that did not repeat", programs, beats, len(seen), unrepeated)
}

// pastFaults are seeds that once found a fault.
var pastFaults = map[*kind][]uint64{
	pgxPool:   {817858814, 748085493, 30285515},             // a write in a read-only transaction; a batch that cannot be built; a call on a closed connection
	pgxDB:     {747528656, 571208224},                       // a Ping whose context ends; the order of idle sessions after that
	pgxStdlib: {163937560, 275449595, 607837326, 309988604}, // a Stmt closed beside a Tx; dead idle connections; a cancelled dial that had waited for room
	goMySQL:   {137107180},                                  // a bad argument and a done context
}

func (k *kind) seeds(yield func(uint64) bool) {
	switch {
	case *replay != 0:
		yield(*replay)
	case *duration > 0:
		for end := time.Now().Add(*duration); time.Now().Before(end) && yield(1+rand.Uint64N(1e9)); {
		}
	default:
		slices.Values(slices.Concat(fixedSeeds, pastFaults[k]))(yield)
	}
}

// A failure is a difference between the transcripts, or a broken invariant.
type failure struct {
	step      string
	got, want string
	certain   bool // no accident of timing can explain it
}

var particulars = regexp.MustCompile(`\d+|"(\\.|[^"])*"`)

// signature is the same for failures that differ only in numbers and quoted text.
func (f *failure) signature() string {
	step, _, _ := strings.Cut(f.step, " ")
	if strings.HasPrefix(f.got, "hook ") && strings.HasPrefix(f.want, "hook ") {
		step = "any step"
	}
	return particulars.ReplaceAllString(fmt.Sprintf("%s: got <%s>, want <%s>", step, f.got, cmp.Or(f.want, "nothing")), "_")
}

func TestEveryMethodIsGenerated(t *testing.T) {
	for _, v := range []any{&sql.DB{}, &sql.Conn{}, &sql.Tx{}, &sql.Stmt{}, &pgxpool.Pool{}, &pgxpool.Conn{}, &pgxpool.Tx{}} {
		for m := range reflect.TypeOf(v).Methods() {
			if methodsOf(v)[m.Name] == nil {
				t.Errorf("no program calls %T.%s", v, m.Name)
			}
		}
	}
}
