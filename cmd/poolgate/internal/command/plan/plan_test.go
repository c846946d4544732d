package plan_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/poolgate/poolgate/cmd/poolgate/cli"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/plan"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

const shop = "../../plan/testdata/shop.yaml"

func run(t testing.TB, stdin, args string) (code int, output string) {
	var out bytes.Buffer
	code = cli.Run(t.Context(), strings.Fields("plan "+args), strings.NewReader(stdin), &out, &out)
	return code, out.String()
}

func expect(t *testing.T, stdin, args string, code int, parts ...string) {
	t.Helper()
	got, out := run(t, stdin, args)
	for _, part := range parts {
		if got != code || !strings.Contains(out, part) || strings.Contains(out, "hunter2") {
			t.Errorf("plan %s: exit %d; want %d and %q in:\n%s", args, got, code, part, out)
		}
	}
}

func TestRolloutPastMaxConnectionsIsRejected(t *testing.T) {
	const rollout = "--max-connections 30 --reserved 3 --instances 4 --surge 2 --headroom 0"
	expect(t, "", rollout+" --pool 10", 1, "39 too many", "a pool of 3 each (4 without a control connection)", "Budget: 27, MaxInstances: 6")
	expect(t, "", rollout+" --pool 3", 0, "The plan fits.")
	expect(t, "", rollout+" --pool 4", 1, "3 too many")
	expect(t, "", rollout+" --pool 4 --no-control", 0, "The plan fits.")
	expect(t, "", rollout+" --pool 1 --listeners 3", 1, "even with pools of 1")
}

func TestAPlanMustLeaveHeadroom(t *testing.T) {
	const full = "--max-connections 103 --instances 4 --surge 0 --pool 24"
	expect(t, "", full, 1, "10 too many", "a pool of 21 each", "Budget: 90")
	expect(t, "", full+" --headroom 1", 1, "1 too many")
	expect(t, "", full+" --headroom 50%", 1, "a pool of 11 each")
	expect(t, "", full+" --headroom 0", 0, "The plan fits.")
	const service = "\nservices: [{instances: 4, surge: 0, pool: 24}]"
	expect(t, "database: {max_connections: 500, user_limit: 100}"+service, "-", 1, "10 too many (the user's")
	expect(t, "database: {max_connections: 500}\npooler: {max_clients: 100, server_conns: 20}"+service, "-", 1, "10 too many (1 x 100 clients")
}

func TestFiguresRestOnTheProposal(t *testing.T) {
	expect(t, "", "--max-connections 103 --instances 4 --surge 0 --pool 60 --hold 100ms --rate 840 --attempts 2", 1,
		"with the proposed pool of 21", "210/s an instance", "840/s on 4", "a pool of 21 is below", "2.0 times its capacity")
	expect(t, "database: {max_connections: 103}\npooler: {max_clients: 999, server_conns: 200}\nservices: [{instances: 4, pool: 60, hold: 100ms, rate: 1000}]",
		"-", 1, "keep 100 connections busy, and the pooler has 90")
}

func TestExpectedRetriesCountTowardsThePool(t *testing.T) {
	const service = "--max-connections 300 --instances 1 --pool 30 --hold 50ms --attempts 3 --rate "
	expect(t, "", service+"500", 0, "29, for 500/s")
	expect(t, "", service+"400 --retry-share 25%", 0, "29, for 500/s", "as expected 25% more calls, or 500/s", "3 attempts a call, or 1,200/s")
	expect(t, "", service+"500 --retry-share 12.5%", 0, "a pool of 30 is below")
}

func TestPlanThatFitsOnlyWithoutARolloutSaysSo(t *testing.T) {
	for flags, warned := range map[string]bool{"--pool 43": true, "--pool 43 --surge 0": false, "--pool 30": false} {
		if code, out := run(t, "", "--max-connections 300 --instances 6 "+flags); code != 0 || strings.Contains(out, "no surge is given") != warned {
			t.Errorf("%s: exit %d:\n%s", flags, code, out)
		}
	}
}

func TestFlagsGiveTheSizing(t *testing.T) {
	expect(t, "", "--max-connections 300 --instances 1 --surge 25% --pool 40 --hold 50ms --rate 500 --deadline 650ms "+
		"--attempts 3,3 --health-every 5s --health-probers 2", 0,
		"800/s an instance", "MaxWait 100ms, MaxStatement 400ms, Margin 150ms", "9 attempts a call, or 4,500/s", "0.8/s at peak")
}

func TestFileAsPeopleSaveItGivesTheSameReport(t *testing.T) {
	text, err := os.ReadFile(shop)
	Must(t, err)
	_, want := run(t, "", shop)
	saved := "\ufeff" + strings.NewReplacer("\n", "\r\n", "pool: 40", `pool: "40"`, "50ms\n", "50 ms\n", "version: 1", "---").Replace(string(text))
	expect(t, saved, "-", 1, want)
}

// The file and its report are of version 1, which every release must keep.
func TestJSONKeepsItsFormat(t *testing.T) {
	want, err := os.ReadFile("../../plan/testdata/shop.json")
	Must(t, err)
	expect(t, "", shop+" --json", 1, string(want))
}

func TestBadInputNamesItsCause(t *testing.T) {
	t.Setenv("POOLGATE_DSN", "")
	const service = "database: {max_connections: 100}\nservices:\n  - instances: 2\n"
	for _, c := range []struct{ stdin, args, want string }{
		{"", "", "give a plan file, or flags"},
		{"", "--instances 2 --pool 5", "--max-connections is missing"},
		{"", "--max-connections 3 --instances 2 --pool 5", "--reserved is 3; want less than"},
		{"", "--max-connections 30 --instances -2 --pool 5", "--instances is -2"},
		{"", "--max-connections 30 --instances 2 --pool 5 --hold 50", "--hold is 50, with no unit"},
		{"", "--max-connections 30 --instances 2 --pool 5 --attempts 0", "--attempts is [0]"},
		{"", "--max-connections 30 --instances 2 --pool 5 --retry-share 0.1", "want a percentage"},
		{"", "--max-connections 30 --instances 2 --pool 5 --retry-share NaN%", "want a percentage"},
		{"", "--max-connections 30 --instances 2 --pool 5 --retry-share 150% --attempts 2", "--retry-share is 150%; the attempts allow at most 100%"},
		{"", shop + " --headroom 100%", "--headroom is 100%"},
		{"", shop + " --pool 5", "--pool describes a service"},
		{"", shop + " --direct -1", "--direct is -1"},
		{"", shop + " --dsn=", "--dsn is empty"},
		{"", shop + " --dsn postgres://app:hunter2@127.0.0.1:port/shop", "port"},
		{"", "absent.yaml", "absent.yaml"},
		{"", "-", "services: has 0 entries"},
		{service, "-", "standard input:3: services"},
		{service + "    pol: 5", "-", `did you mean "pool"?`},
		{service + "    pool: 5\n    autoscale_max: 1", "-", "standard input:5"},
		{service + "    pool: 5\n    name: \"a\\e[2J\"", "-", "want printable text"},
		{"version: 2\nregions: []", "-", "upgrade it"},
		{strings.Repeat("#\n", 200_000), "-", "limit of 256 KiB"},
	} {
		expect(t, c.stdin, c.args, 2, c.want)
	}
}

func TestVariableIsAskedOnlyForAMissingLimit(t *testing.T) {
	t.Setenv("POOLGATE_DSN", "postgres://app:hunter2@127.0.0.1:port/shop")
	expect(t, "", "--instances 2 --pool 5", 2, "port")
	expect(t, "", "--instances 2 --pool 5 --max-connections 100", 0, "The plan fits.")
	expect(t, "", shop, 1, "does not fit")
}

func TestLimitsComeFromTheServer(t *testing.T) {
	available := func(t *testing.T, dsn string, want int) {
		t.Helper()
		_, out := run(t, "", "--instances 2 --pool 5 --json --dsn "+dsn)
		var r plan.Report
		if err := json.Unmarshal([]byte(out), &r); err != nil || r.Limits[0].Available != want {
			t.Errorf("want %d available, got %s", want, out)
		}
	}
	t.Run("PostgreSQL", func(t *testing.T) {
		t.Parallel()
		db, _ := testdb.PrivatePostgres(t, server.Settings{"max_connections": "30", "superuser_reserved_connections": "5"})
		user := db.NewUser(t)
		available(t, user.DSN(), 25)
		db.Exec(t, "alter role "+user.User+" connection limit 9")
		available(t, user.DSN(), 9)
	})
	t.Run("MariaDB", func(t *testing.T) {
		t.Parallel()
		db, _ := testdb.PrivateMySQL(t, server.Settings{"max_connections": "40"})
		user := db.NewUser(t)
		available(t, user.DSN(), 40)
		db.Exec(t, "alter user "+user.User+" with max_user_connections 9")
		available(t, user.DSN(), 9)
	})
}

func BenchmarkPlan(b *testing.B) {
	for _, services := range []int{10, 100} {
		b.Run(fmt.Sprint("services=", services), func(b *testing.B) {
			text := fmt.Sprintf("database: {max_connections: %d}\nservices:\n", 200*services)
			for i := range services {
				text += fmt.Sprintf("  - {name: s%d, instances: 6, surge: 25%%, pool: 40, hold: 50ms, rate: 4000, deadline: 650ms, attempts: [2, 3]}\n", i)
			}
			for b.Loop() {
				if code, out := run(b, text, "-"); code != 1 {
					b.Fatal(out)
				}
			}
		})
	}
}
