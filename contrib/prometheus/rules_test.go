package promgate_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
)

func promtool(t *testing.T, args ...string) {
	path, err := exec.LookPath("promtool")
	if err != nil {
		if os.Getenv("POOLGATE_REQUIRE_SERVERS") != "" {
			t.Fatal(err)
		}
		t.Skip(err)
	}
	if out, err := exec.CommandContext(t.Context(), path, args...).CombinedOutput(); err != nil {
		t.Errorf("promtool %v: %v\n%s", args, err, out)
	}
}

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal([]byte(read(t, "dashboard.json")), &dashboard); err != nil || len(dashboard.Panels) == 0 {
		t.Fatal("no panels:", err)
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.ReplaceAll(target.Expr, "$__rate_interval", "1m"))
		}
	}
	return queries
}

func TestAlertsFireWhenTheyShould(t *testing.T) {
	promtool(t, "test", "rules", "testdata/alerts_test.yml")
}

func TestDashboardQueriesParse(t *testing.T) {
	var rules []map[string]string
	for _, query := range dashboardQueries(t) {
		rules = append(rules, map[string]string{"record": "panel", "expr": query})
	}
	list, err := json.Marshal(rules)
	must(t, err)
	path := filepath.Join(t.TempDir(), "rules.yml")
	must(t, os.WriteFile(path, []byte(`groups: [{name: dashboard, rules: `+string(list)+`}]`), 0o600))
	promtool(t, "check", "rules", "--lint=none", path)
}

var (
	selector = regexp.MustCompile(`(poolgate_\w+)(\{[^}]*\})?`)
	matcher  = regexp.MustCompile(`(\w+)(=~|!~|!=|=)("[^"]*")`)
	grouping = regexp.MustCompile(`by \(([^)]*)\)`)
)

func TestQueriesUseRealMetricsAndLabels(t *testing.T) {
	var exported string
	synctest.Test(t, func(t *testing.T) { exported = scrape(t, eventful(t)) })
	series := map[string]string{}
	for _, m := range selector.FindAllStringSubmatch(exported, -1) {
		series[m[1]] += m[2] + `{job="",instance=""}` // which Prometheus adds
	}
	for _, query := range append(dashboardQueries(t), strings.Split(read(t, "alerts.yml"), "- alert:")...) {
		var labels string
		for _, m := range selector.FindAllStringSubmatch(query, -1) {
			if labels += series[m[1]]; series[m[1]] == "" {
				t.Errorf("no metric %s", m[1])
			}
			for _, match := range matcher.FindAllStringSubmatch(m[2], -1) {
				want := match[1] + "="
				if match[2] == "=" {
					want = match[0]
				}
				if !strings.Contains(series[m[1]], want) {
					t.Errorf("%s has no %s", m[1], want)
				}
			}
		}
		for _, by := range grouping.FindAllStringSubmatch(query, -1) {
			for label := range strings.SplitSeq(by[1], ", ") {
				if !strings.Contains(labels, label+"=") {
					t.Errorf("no label %s in %s", label, query)
				}
			}
		}
	}
	manual := read(t, "../../docs/metrics.md")
	for _, m := range regexp.MustCompile(`# TYPE poolgate_(\w+)`).FindAllStringSubmatch(exported, -1) {
		if !strings.Contains(manual, "`"+m[1]+"`") {
			t.Errorf("docs/metrics.md leaves out %s", m[1])
		}
	}
}
