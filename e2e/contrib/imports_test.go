package contrib_test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// Go lets a contrib module import the library's internal packages, as its path is
// below the library's. But users upgrade the two apart, and only the public API
// stays the same.
func TestContribImportsNothingInternal(t *testing.T) {
	files := 0
	err := filepath.WalkDir("../../contrib", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".go" {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		files++
		for _, spec := range file.Imports {
			if slices.Contains(strings.Split(strings.Trim(spec.Path.Value, "\"`"), "/"), "internal") {
				t.Errorf("%s imports %s", path, spec.Path.Value)
			}
		}
		return nil
	})
	if err != nil || files == 0 {
		t.Fatalf("read %d files: %v", files, err)
	}
}
