package stack

import (
	"fmt"
	"hash/fnv"
	"path"
	"reflect"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
)

// Operations are told apart by this many of the user's frames, so that the
// callers of a shared helper are not taken for one.
const pathFrames = 6

// The import paths of the engine, which this package is a part of, and of the library.
var (
	engine = path.Dir(reflect.TypeFor[Site]().PkgPath())
	module = path.Join(engine, "../..")
)

var mainModule = func() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Main.Path
	}
	return ""
}()

var sourceRoot = func() string {
	_, file, _, _ := runtime.Caller(0)
	return path.Join(file, "../../../..") + "/"
}()

// plumbing lists the packages of others that carry a call to the gate and never start one.
var plumbing = []string{
	"context", "database/sql", "iter", "maps", "reflect", "runtime", "slices", "sync", "testing",
	"github.com/jackc/pgx/v5", "github.com/jackc/pgx/v5/pgxpool", "github.com/jackc/pgx/v5/stdlib",
}

// Site describes the code that called.
type Site struct {
	// Function is the full name of the nearest function of the user's own.
	Function string
	// Outer is Function without the numbers of closures, which change when code
	// moves. Name is Outer without the package's folders.
	Outer, Name string
	// Short is that function with its file's base name and line. Long has the
	// file's whole path.
	Short, Long string
	// Path is the same for calls that share their nearest user frames.
	Path uint32
	// Functions names every function on the stack, nearest first.
	Functions []string
	// Certain is how many of them the [Fingerprint] covers. The rest may be another caller's.
	Certain int
	Entry   Entry
}

// Resolve describes the caller's call stack. It is slow: keep its result under
// the [Fingerprint].
func Resolve() Site {
	var pcs [2 * depth]uintptr
	var frames []runtime.Frame
	iter := runtime.CallersFrames(pcs[:runtime.Callers(2, pcs[:])])
	for more := true; more; {
		var f runtime.Frame
		f, more = iter.Next()
		frames = append(frames, f)
	}
	site := describe(frames)
	var covered [depth]uintptr
	for _, pc := range covered[:walk(&covered)] {
		site.Certain = max(site.Certain, 1+slices.Index(pcs[:], pc))
	}
	return site
}

func describe(frames []runtime.Frame) Site {
	entry, inside := entryOf(frames)
	site := Site{Entry: entry}
	for _, f := range frames {
		site.Functions = append(site.Functions, f.Function)
	}
	callers := slices.DeleteFunc(slices.Clone(frames[inside:]), isPlumbing)
	if len(callers) == 0 {
		callers = frames[len(frames)-1:]
	}
	// A library's own goroutine has no frame of the user's.
	first := max(0, slices.IndexFunc(callers, func(f runtime.Frame) bool { return !isLibrary(f) }))
	// A helper keeps its own name where none of the user's code has called it.
	first += max(0, slices.IndexFunc(callers[first:], func(f runtime.Frame) bool { return !isLibrary(f) && !isHelper(f) }))
	f := callers[first]
	site.Function, site.Outer = f.Function, outerOf(f)
	site.Name = path.Base(site.Outer)
	site.Short = fmt.Sprintf("%s (%s:%d)", path.Base(f.Function), path.Base(f.File), f.Line)
	site.Long = fmt.Sprintf("%s (%s:%d)", path.Base(f.Function), f.File, f.Line)
	hash := fnv.New32a()
	for _, f := range callers[:min(len(callers), first+pathFrames)] {
		_, _ = fmt.Fprint(hash, f.Function, f.Line) // a hash takes any write
	}
	site.Path = hash.Sum32()
	return site
}

// numbered matches what the compiler adds for a closure, a go or defer statement,
// the body of a loop over a function, or one of several init functions.
var numbered = regexp.MustCompile(`(\.(func|gowrap|deferwrap)?|-range)\d+\b`)

// NameOf returns a function's name in the form of [Site.Name].
func NameOf(function string) string { return path.Base(outerOf(runtime.Frame{Function: function})) }

func outerOf(f runtime.Frame) string {
	pkg := packageOf(f) + "."
	if name, ok := strings.CutPrefix(f.Function, pkg); ok {
		return pkg + numbered.ReplaceAllString(name, "")
	}
	return f.Function
}

func packageOf(f runtime.Frame) string {
	name, _, _ := strings.Cut(f.Function, "[") // type arguments can hold slashes
	dir, last := path.Split(name)
	pkg, _, _ := strings.Cut(last, ".")
	return dir + pkg
}

func isPlumbing(f runtime.Frame) bool {
	own := ownPackage(f)
	return (own == module || within(own, engine) || slices.Contains(plumbing, packageOf(f))) && !strings.HasSuffix(f.File, "_test.go")
}

// ownPackage returns the package of a frame from this project, or "". It goes by
// the file first: a closure in an inlined function bears its caller's package name.
func ownPackage(f runtime.Frame) string {
	if file, ok := strings.CutPrefix(f.File, sourceRoot); ok {
		return path.Join(module, path.Dir(file))
	}
	if pkg := packageOf(f); within(pkg, module) {
		return pkg
	}
	return ""
}

func within(pkg, root string) bool { return strings.HasPrefix(pkg+"/", root+"/") }

// isOurLibrary tells this project's library from its tests and its programs,
// which use a pool as a user does. Each program is the main module when it runs,
// but for the load generator. A helper such as handletest stands for a driver.
func isOurLibrary(f runtime.Frame) bool {
	pkg := ownPackage(f)
	program := mainModule != module && within(mainModule, module) && (within(pkg, mainModule) || pkg == module+"/lab/load") && !strings.HasSuffix(pkg, "test")
	return pkg != "" && !program && !strings.HasSuffix(f.File, "_test.go")
}

// folded hides the module cache's way of writing capitals.
func folded(name string) string { return strings.ToLower(strings.ReplaceAll(name, "!", "")) }

// isLibrary knows a dependency by its version in the module cache's paths.
func isLibrary(f runtime.Frame) bool {
	if ownPackage(f) != "" {
		return isOurLibrary(f)
	}
	// `go install` builds the program itself in the module cache. Only a path
	// with a host can be there: a bare name such as "db" would match a library's.
	if strings.Contains(mainModule, ".") && strings.Contains("/"+folded(f.File), "/"+folded(mainModule)+"@v") {
		return false
	}
	return strings.Contains(f.File, "@v") || strings.Contains(f.File, "/vendor/") || packageOf(f) == "net/http"
}
