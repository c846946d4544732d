package doctest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"

	"golang.org/x/mod/modfile"
)

// newImporter returns an importer of these packages. Each is compiled in a
// module of the repository that has or requires it. So this module need not,
// and the work is that which the other's tests put in Go's cache anyway.
func newImporter(fset *token.FileSet, packages []string) (types.Importer, error) {
	folders, err := moduleFolders()
	if err != nil {
		return nil, err
	}
	byFolder := map[string][]string{}
	for _, name := range packages {
		module := name
		for module != path.Dir(module) && folders[module] == "" {
			module = path.Dir(module)
		}
		// The standard library has no module, and gets the root's folder.
		folder := filepath.Join(root, folders[module])
		byFolder[folder] = append(byFolder[folder], name)
	}
	built := map[string]listed{}
	for folder, names := range byFolder {
		if err := build(folder, names, built); err != nil {
			return nil, err
		}
	}
	return importer.ForCompiler(fset, "gc", func(name string) (io.ReadCloser, error) {
		if p := built[name]; p.Export == "" {
			return nil, fmt.Errorf("%s does not build in any module of the repository: %s", name, p.Error.Err)
		}
		return os.Open(built[name].Export)
	}), nil
}

// moduleFolders gives each module's path the folder that holds that module, or
// else one whose module requires it.
func moduleFolders() (map[string]string, error) {
	folders := map[string]string{}
	for _, pattern := range []string{"go.mod", "*/go.mod", "contrib/*/go.mod", "bench/*/go.mod"} {
		files, _ := fs.Glob(repository, pattern) // the patterns are sound
		for _, file := range files {
			text, err := fs.ReadFile(repository, file)
			if err != nil {
				return nil, err
			}
			mod, err := modfile.ParseLax(file, text, nil)
			if err != nil {
				return nil, err
			}
			folders[mod.Module.Mod.Path] = path.Dir(file)
			for _, required := range mod.Require {
				if !required.Indirect && folders[required.Mod.Path] == "" {
					folders[required.Mod.Path] = path.Dir(file)
				}
			}
		}
	}
	return folders, nil
}

// listed is what go list says of a package.
type listed struct {
	ImportPath, Export string
	Error              struct{ Err string }
}

func build(folder string, packages []string, built map[string]listed) error {
	args := []string{"list", "-e", "-export", "-json=ImportPath,Export,Error"}
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		args = append(args, "-race")
	}
	var stderr strings.Builder
	cmd := exec.Command("go", append(args, packages...)...)
	cmd.Dir, cmd.Env, cmd.Stderr = folder, append(os.Environ(), "GOWORK=off"), &stderr
	out, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("go list in %s: %w\n%s", folder, err, &stderr)
	}
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var p listed
		if err := decoder.Decode(&p); err != nil {
			return err
		}
		built[p.ImportPath] = p
	}
	return nil
}
