package main

import (
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

var everything = regexp.MustCompile("")

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if (err == nil) != (text == "") || err != nil && !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want %q", err, text)
	}
}

func TestOnlyReviewedVersionsRun(t *testing.T) {
	for _, s := range suites {
		_, err := s.source(t.Context(), "../..")
		wantError(t, err, "")
		s.reviewed = "v0.0.1"
		_, err = s.source(t.Context(), "../..")
		wantError(t, err, "were chosen for v0.0.1")
	}
}

func TestNoTestHidesAnother(t *testing.T) {
	t.Setenv("PGHOST", "elsewhere")
	r := runner{binary: filepath.Join(t.TempDir(), "unruly.test"), env: []string{}, timeout: time.Minute}
	_, err := goCommand(t.Context(), "testdata/unruly", "off", "test", "-c", "-vet=off", "-o", r.binary)
	Must(t, err)
	_, err = r.list(t.Context(), everything, map[string]string{"TestMisspelt": ""})
	wantError(t, err, "TestMisspelt is to be left out, but there is no such test")
	names, err := r.list(t.Context(), everything, map[string]string{"TestLeftOut": "", "TestHangs": ""})
	Must(t, err)

	got := r.run(t.Context(), names)
	r.timeout = 100 * time.Millisecond // too short for the others on a busy machine
	maps.Copy(got, r.run(t.Context(), []string{"TestHangs"}))
	want := map[string][]string{
		"TestHangs": nil, "TestPanics": nil, "TestLeaks": {"TestLeaks"}, "TestSkips": {cleanExit},
		"TestHalf": {"TestHalf/good"}, "TestPasses": {"TestPasses", cleanExit},
	}
	if !maps.EqualFunc(got, want, func(o outcome, passed []string) bool { return slices.Equal(o.passed, passed) }) {
		t.Errorf("got %v\nwant these to pass: %v", got, want)
	}
}

func TestCompare(t *testing.T) {
	all := []string{"TestA", "TestA/sub", cleanExit}
	listed := map[string]string{"TestA": "reads Stat"}
	for name, c := range map[string]struct {
		bare, gated []string
		pools       int
		mayDiffer   map[string]string
		pattern     string
		wantErr     string
		wantShown   bool
	}{
		"same":                  {bare: all, gated: all, pools: 1},
		"fails bare too":        {pools: 1},
		"passes only gated":     {gated: all, pools: 1},
		"fails gated":           {bare: all, pools: 1, wantErr: "not gated: TestA", wantShown: true},
		"subtest skips gated":   {bare: all, gated: []string{"TestA", cleanExit}, pools: 1, wantErr: "not gated: TestA", wantShown: true},
		"subtest of a failure":  {bare: []string{"TestA/sub"}, pools: 1, wantErr: "not gated: TestA", wantShown: true},
		"process fails gated":   {bare: all, gated: all[:2], pools: 1, wantErr: "not gated: TestA", wantShown: true},
		"listed":                {bare: all, pools: 1, mayDiffer: listed, wantShown: true},
		"listed but same":       {bare: all, gated: all, pools: 1, mayDiffer: listed, wantErr: "TestA is listed"},
		"listed but gone":       {pools: 1, mayDiffer: map[string]string{"TestB": ""}, wantErr: "TestB is listed"},
		"listed and not chosen": {pools: 1, mayDiffer: map[string]string{"TestB": ""}, pattern: "TestA"},
		"nothing was gated":     {bare: all, gated: all, wantErr: "no test opened a gated pool"},
	} {
		t.Run(name, func(t *testing.T) {
			var out strings.Builder
			err := compare(&out, map[string]outcome{"TestA": {passed: c.bare}},
				map[string]outcome{"TestA": {passed: c.gated, pools: c.pools, output: "what went wrong\n"}},
				c.mayDiffer, regexp.MustCompile(c.pattern))
			wantError(t, err, c.wantErr)
			Equal(t, "the gated output is shown", strings.Contains(out.String(), "what went wrong"), c.wantShown)
		})
	}
}

func TestRewriteKeepsLineNumbers(t *testing.T) {
	const untouched = "package p\n\nvar a, b = mysql.Open(c), pgxpool.ParseConfig(d)\n"
	for source, want := range map[string]string{
		untouched: untouched,
		"// A package p.\npackage p\n\nvar db = sql.OpenDB(c)\n": "// A package p.\npackage p; import \"m/shim\"\n\nvar db = shim.OpenDB(c)\n\nvar _ = sql.Open\n",
		"package p\nvar err = conn.Raw(f)\n":                     "package p; import \"m/shim\"\nvar err = shim.Raw(conn, f)\n\nvar _ = shim.Raw\n",
	} {
		Equal(t, source, rewrite(source, "m/shim"), want)
	}
}

func TestArguments(t *testing.T) {
	o, err := parse([]string{"-timeout", "5s", "pq", "-run", "^TestA", "mysql"})
	if err != nil || len(o.suites) != 2 || o.suites[1].name != "mysql" || o.pattern.String() != "^TestA" || o.timeout != 5*time.Second {
		t.Errorf("got %+v, %v", o, err)
	}
	if o, err := parse(nil); err != nil || len(o.suites) != len(suites) {
		t.Errorf("without arguments: %d suites, %v; want all", len(o.suites), err)
	}
	for args, text := range map[string]string{"oracle": `no suite is called "oracle"`, "-timeout 0": "-timeout is 0s", "-run (": "missing closing )"} {
		_, err := parse(strings.Fields(args))
		wantError(t, err, text)
	}
}
