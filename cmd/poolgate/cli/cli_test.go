package cli

import (
	"runtime"
	"strings"
	"testing"
)

func TestNoArgumentsPrintsTheHelp(t *testing.T) {
	var out strings.Builder
	if code := Run(t.Context(), nil, nil, &out, &out); code != 0 || !strings.Contains(out.String(), "poolgate drill") {
		t.Errorf("exit %d:\n%s", code, &out)
	}
}

func TestVersionNamesTheBuild(t *testing.T) {
	for _, arg := range []string{"version", "--version"} {
		var out, errOut strings.Builder
		code := Run(t.Context(), []string{arg}, nil, &out, &errOut)
		if want := "poolgate (devel) " + runtime.Version(); code != 0 || !strings.HasPrefix(out.String(), want) {
			t.Errorf("%s: exit %d with %q and %q; want %q", arg, code, &out, &errOut, want)
		}
	}
}

func TestMisplacedConnectionStringIsNotPrinted(t *testing.T) {
	const url = "postgres://app:hunter2@db/shop"
	for _, args := range [][]string{
		{url},
		{"drill", url},
		{"drill", `app:hunter2"@tcp(db)/shop`},
		{"drill", "host=db password = hunter2"},
		{"drill", "--seed=" + url},
		{"drill", "--seed", url},
		{"drill", "-dsn=" + url},
	} {
		var out strings.Builder
		code := Run(t.Context(), args, nil, &out, &out)
		if code != exitUsage || strings.Contains(out.String(), "hunter2") || !strings.Contains(out.String(), "--help") {
			t.Errorf("%q: exit %d:\n%s", args, code, &out)
		}
	}
}
