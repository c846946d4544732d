package cli

import (
	"strings"
	"testing"
)

func TestNoArgumentsPrintsTheHelp(t *testing.T) {
	var out strings.Builder
	if code := Run(t.Context(), nil, nil, &out, &out); code != 0 || !strings.Contains(out.String(), "poolgate drill") {
		t.Errorf("exit %d:\n%s", code, &out)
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
