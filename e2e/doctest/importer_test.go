package doctest

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"strings"
)

// newImporter returns an importer of these packages, compiled in the
// repository's workspace. Other tests put the same work in Go's cache.
func newImporter(fset *token.FileSet, packages []string) (types.Importer, error) {
	args := []string{"list", "-e", "-export", "-f", `{{.ImportPath}}{{"\t"}}{{.Export}}`}
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		args = append(args, "-race")
	}
	var stderr strings.Builder
	cmd := exec.Command("go", append(args, packages...)...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go list: %w\n%s", err, &stderr)
	}
	exports := map[string]string{}
	for line := range strings.Lines(string(out)) {
		name, file, _ := strings.Cut(strings.TrimSpace(line), "\t")
		exports[name] = file
	}
	return importer.ForCompiler(fset, "gc", func(name string) (io.ReadCloser, error) {
		if exports[name] == "" {
			return nil, fmt.Errorf("%s does not build in any module of the repository; go build %[1]s says why", name)
		}
		return os.Open(exports[name])
	}), nil
}
