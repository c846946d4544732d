package stack

import (
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// helpers is the code that users have asked to be passed over when a call is named.
var helpers struct {
	seen sync.Map // the program counters that have called MarkFunction
	// marks is a part of every fingerprint, so a new mark outdates each Site that was kept.
	marks atomic.Uint64

	mu                  sync.Mutex
	functions, packages []string
}

// MarkFunction makes a helper of the function that called its caller.
func MarkFunction() {
	var pc [1]uintptr
	runtime.Callers(3, pc[:])
	if _, seen := helpers.seen.Load(pc[0]); seen {
		return
	}
	frame, _ := runtime.CallersFrames([]uintptr{pc[0]}).Next()
	mark(&helpers.functions, frame.Function)
	helpers.seen.Store(pc[0], true)
}

// MarkPackage makes a helper of every function in a package and in those beneath it.
func MarkPackage(importPath string) { mark(&helpers.packages, strings.TrimSuffix(importPath, "/")) }

func mark(list *[]string, name string) {
	helpers.mu.Lock()
	defer helpers.mu.Unlock()
	if !slices.Contains(*list, name) {
		*list = append(*list, name)
		helpers.marks.Add(1)
	}
}

func isHelper(f runtime.Frame) bool {
	pkg := strings.ReplaceAll(packageOf(f), "%2e", ".") // as the linker writes a dot in a path's last element
	helpers.mu.Lock()
	defer helpers.mu.Unlock()
	return slices.ContainsFunc(helpers.packages, func(root string) bool { return within(pkg, root) }) ||
		slices.ContainsFunc(helpers.functions, func(helper string) bool {
			rest, ok := strings.CutPrefix(f.Function, helper)
			return ok && (rest == "" || rest[0] == '.' || rest[0] == '-') // itself, or a closure or loop in it
		})
}
