package doctest

import (
	"bytes"
	"encoding/json"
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
	args := []string{"list", "-e", "-export", "-json=ImportPath,Export,Error"}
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
	type listed struct {
		ImportPath, Export string
		Error              struct{ Err string }
	}
	built := map[string]listed{}
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var p listed
		if err := decoder.Decode(&p); err != nil {
			return nil, err
		}
		built[p.ImportPath] = p
	}
	return importer.ForCompiler(fset, "gc", func(name string) (io.ReadCloser, error) {
		if p := built[name]; p.Export == "" {
			return nil, fmt.Errorf("%s does not build in any module of the repository: %s", name, p.Error.Err)
		}
		return os.Open(built[name].Export)
	}), nil
}
