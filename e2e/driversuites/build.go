package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
)

// goCommand runs go in dir, with the given go.work or "off".
func goCommand(ctx context.Context, dir, work string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(cmd.Environ(), "GOWORK="+work)
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go %s: %w\n%s%s", args[0], err, out, &stderr)
	}
	return out, nil
}

// source returns the module cache's folder for the version that the e2e module
// requires, if that is the reviewed one.
func (s suite) source(ctx context.Context, checkout string) (string, error) {
	out, err := goCommand(ctx, filepath.Join(checkout, "e2e"), "off", "mod", "download", "-json", s.module)
	if err != nil {
		return "", err
	}
	var found struct{ Path, Version, Dir string }
	if err := json.Unmarshal(out, &found); err != nil {
		return "", fmt.Errorf("finding %s in the module cache: %w", s.module, err)
	}
	if found.Path != s.module || found.Version != s.reviewed {
		return "", fmt.Errorf("go.mod has %s %s, but the tests to leave out were chosen for %s; review them in e2e/driversuites/suites.go",
			found.Path, found.Version, s.reviewed)
	}
	return found.Dir, nil
}

// build copies the module at source to dir, gates the copy if asked, and
// compiles the suite. It returns the test binary's path.
func (s suite) build(ctx context.Context, checkout, source, dir string, gated bool) (string, error) {
	if err := os.CopyFS(dir, os.DirFS(source)); err != nil {
		return "", err
	}
	if gated {
		if err := s.gate(checkout, dir); err != nil {
			return "", err
		}
	}
	// The bare copy joins the checkout too, to get the same dependencies.
	work, binary := filepath.Join(dir, "go.work"), filepath.Join(dir, "suite.test")
	if _, err := goCommand(ctx, dir, work, "work", "init", ".", checkout, filepath.Join(checkout, "e2e")); err != nil {
		return "", err
	}
	// With -trimpath, the build cache serves a new temporary folder.
	_, err := goCommand(ctx, dir, work, "test", "-c", "-trimpath", "-vet=off", "-o", binary, "./"+s.dir)
	return binary, err
}

// gate adds the shim to the copy in dir, and makes the suite call it.
func (s suite) gate(checkout, dir string) error {
	if err := os.Mkdir(filepath.Join(dir, "shim"), 0o700); err != nil {
		return err
	}
	for _, name := range s.shims {
		content, err := os.ReadFile(filepath.Join(checkout, "e2e/driversuites/shim", name))
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(dir, "shim", name), content, 0o600); err != nil {
			return err
		}
	}

	root := os.DirFS(dir)
	files, err := fs.Glob(root, path.Join(s.dir, "*_test.go"))
	if err != nil {
		return err
	}
	for _, name := range append(files, s.helpers...) {
		if name == s.observer {
			continue
		}
		content, err := fs.ReadFile(root, name)
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(dir, name), []byte(rewrite(string(content), s.module+"/shim")), 0o600); err != nil {
			return err
		}
	}
	return nil
}
