package server

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestFindPrefersTheHighestVersion(t *testing.T) {
	const program = "poolgate-no-such-server.exe"
	root := t.TempDir()
	pattern := filepath.Join(root, "*")
	_, err := find(program, "some-package", pattern)
	if e, ok := errors.AsType[*NotInstalledError](err); !ok || e.Package != "some-package" {
		t.Fatalf("got %v, want a NotInstalledError", err)
	}
	for _, version := range []string{"9", "15", "17"} {
		dir := filepath.Join(root, version)
		Must(t, errors.Join(os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, program), nil, 0o700)))
	}
	want := filepath.Join(root, "17", program)
	if got, err := find(program, "", pattern); got != want {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestAChosenSetThatIsMissingFailsAndSaysWhy(t *testing.T) {
	empty := t.TempDir()
	for set, want := range map[string]string{"newst": `want it empty, "newest" or`, empty: "there is no " + empty} {
		t.Setenv(SetEnv, set)
		_, postgresErr := StartPostgres(t.Context(), nil)
		_, mysqlErr := StartMariaDB(t.Context(), nil)
		for _, err := range []error{postgresErr, mysqlErr} {
			if _, skips := errors.AsType[*NotInstalledError](err); skips || err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%s=%s: got %v, want a failure with %q", SetEnv, set, err, want)
			}
		}
	}
}
