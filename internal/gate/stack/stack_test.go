package stack

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
)

func TestGoroutineAgreesWithTheRuntime(t *testing.T) {
	var wg sync.WaitGroup
	for range 100 {
		wg.Go(func() {
			if got, want := Goroutine(), slowGoroutine(); got != want || got == 0 {
				t.Errorf("got goroutine %d; the runtime says %d", got, want)
			}
		})
	}
	wg.Wait()
}

//go:noinline
func under(frames int) (uint64, Site) {
	if frames == 0 {
		return Fingerprint(), Resolve()
	}
	return under(frames - 1)
}

func TestFingerprintTellsCallersApart(t *testing.T) {
	seen := map[uint64]int{}
	for range 3 {
		a, _ := under(20)
		b, _ := under(20)
		deep, _ := under(10 * depth) // the stack grows and moves
		seen[a]++
		seen[b]++
		seen[deep]++
	}
	if len(seen) != 3 {
		t.Errorf("three call stacks gave the fingerprints %v", seen)
	}
}

func TestPathTellsTheCallersOfAHelperApart(t *testing.T) {
	_, a := under(1)
	_, b := under(1)
	if a.Short != b.Short || a.Path == b.Path || !strings.HasPrefix(a.Short, "stack.under (stack_test.go:") {
		t.Errorf("got %+v and %+v", a, b)
	}
}

func TestTheSiteIsTheUsersOwnCode(t *testing.T) {
	frame := func(function, file string) runtime.Frame {
		return runtime.Frame{Function: function, File: file, Line: 7}
	}
	below := []runtime.Frame{
		frame(module+".(*Gate).acquire", "/src/poolgate/acquire.go"),
		frame("database/sql.(*DB).retry", "/go/src/database/sql/sql.go"),
		frame("main.run.Raw.func1", sourceRoot+"sqlgate/sqlgate.go"),
		frame("database/sql.(*Conn).Raw", "/go/src/database/sql/sql.go"),
		frame("gorm.io/gorm.(*DB).Find", "/mod/gorm.io/gorm@v1.31.2/finisher_api.go"),
		frame("main.run.Transaction.func2", "/mod/gorm.io/gorm@v1.31.2/finisher_api.go"),
		frame(module+"/retry.Do[...]", "/src/poolgate/retry/retry.go"),
	}
	defer func(was string) { mainModule = was }(mainModule)
	mainModule = "example.com/Shop"
	for want, top := range map[string]runtime.Frame{
		"orders.List (list.go:7)":             frame("shop/orders.List", "/home/shop/orders/list.go"),
		"main.run (main.go:7)":                frame("main.run", "/mod/example.com/!shop@v1.0.1/main.go"),
		"cart.Add (add.go:7)":                 frame("example.com/Shop/cart.Add", "example.com/Shop@v1.0.1/cart/add.go"),
		"gorm.(*DB).Find (finisher_api.go:7)": frame("runtime.goexit", "/go/src/runtime/asm.s"),
	} {
		if got := describe(append(below[:len(below):len(below)], top)).Short; got != want {
			t.Errorf("got %q; want %q", got, want)
		}
	}
}

func TestANameHasNoneOfTheCompilersNumbers(t *testing.T) {
	for function, want := range map[string]string{
		"shop/v1.2/orders.(*Store).List.func3.1":   "orders.(*Store).List",
		"shop/orders.List[...]-range1.deferwrap2":  "orders.List[...]",
		"shop/orders.Start.gowrap1":                "orders.Start",
		"shop/orders.init.0.func12":                "orders.init",
		"shop/orders.func1":                        "orders.func1",
		"shop/orders.Store.func2Of.Sha256.func1.2": "orders.Store.func2Of.Sha256",
	} {
		if got := describe([]runtime.Frame{{Function: function, File: "/shop/f.go"}}).Name; got != want {
			t.Errorf("%s: got %q; want %q", function, got, want)
		}
	}
}

func TestAHelperPackageCoversThoseBeneathItAndNoOthers(t *testing.T) {
	var prints [2]uint64
	for i := range prints {
		prints[i] = Fingerprint()
		MarkPackage(fmt.Sprint("unused/", helpers.marks.Load()))
	}
	if prints[0] == prints[1] {
		t.Error("a new mark left the old names in use")
	}
	MarkPackage("depot/ent.v2")
	MarkPackage("depot/gen")
	for want, functions := range map[string][]string{
		"orders.List":    {"depot/gen/user.Scan", "depot/gen.All.func1", "depot/ent%2ev2.Query", "depot/orders.List"},
		"generator.Next": {"depot/gen.All", "depot/generator.Next", "depot/orders.List"},
		"gen.All":        {"depot/gen.All", "runtime.goexit"},
	} {
		var frames []runtime.Frame
		for _, function := range functions {
			frames = append(frames, runtime.Frame{Function: function, File: "/depot/f.go"})
		}
		if got := describe(frames).Name; got != want {
			t.Errorf("%v: got %q; want %q", functions, got, want)
		}
	}
}

func TestOurOwnProgramsAreUsersOfTheLibrary(t *testing.T) {
	defer func(was string) { mainModule = was }(mainModule)
	own := func(pkg, function string) runtime.Frame {
		return runtime.Frame{Function: module + "/" + pkg + "." + function, File: sourceRoot + pkg + "/f.go"}
	}
	frames := []runtime.Frame{
		own("internal/new", "Get"), {Function: "database/sql.(*DB).Exec"}, own("outbox", "Add"), own("tool/internal/work", "Do"), {Function: "runtime.goexit"},
	}
	for program, want := range map[string]string{module + "/tool": "work.Do", module + "/to": "outbox.Add", module: "outbox.Add"} {
		mainModule = program
		if got := describe(frames); !strings.HasPrefix(got.Short, want) || got.Entry != Call {
			t.Errorf("in %s: got %q, entry %d; want %s", program, got.Short, got.Entry, want)
		}
	}
	mainModule = module + "/tool"
	if got := describe(append([]runtime.Frame{own("lab/load", "Send")}, frames...)); !strings.HasPrefix(got.Short, "load.Send") {
		t.Errorf("got %q; want the lab's workload", got.Short)
	}
}

func TestALibraryIsNotTakenForAProgramOfALikeName(t *testing.T) {
	defer func(was string) { mainModule = was }(mainModule)
	for program, library := range map[string]string{
		"db":            "github.com/upper/db",
		"orm":           "gorm.io/gorm",
		"example.com/a": "my.example.com/a",
	} {
		mainModule = program
		if !isLibrary(runtime.Frame{Function: library + ".Find", File: "/mod/" + library + "@v1.0.0/find.go"}) {
			t.Errorf("%s passes for the program %s", library, program)
		}
	}
}

func BenchmarkFingerprint(b *testing.B) {
	for b.Loop() {
		Fingerprint()
	}
}
