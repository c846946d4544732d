package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestStartsWithItsOwnDatabaseAndIsUnreadyBeforeItStops(t *testing.T) {
	t.Setenv("POOLGATE_TOKEN", "")
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	printed, stdout := io.Pipe()
	done := make(chan error, 1)
	go func() {
		done <- run(ctx, []string{"-http=127.0.0.1:0", "-grpc=127.0.0.1:0", "-lame-duck=2s", "-config=poolgate.yml", "-fleet-budget=40"}, stdout, t.Output())
		stdout.Close()
	}()
	lines := bufio.NewReader(printed)
	line, err := lines.ReadString('\n')
	if err != nil {
		err := <-done
		if _, missing := errors.AsType[*server.NotInstalledError](err); missing {
			testdb.Missing(t, err)
		}
		t.Fatal(err)
	}
	answers := func(path string, status int) {
		testdb.Eventually(t, path, func() bool {
			res, err := http.Get(strings.Fields(line)[1] + path)
			if err != nil {
				return false
			}
			defer res.Body.Close()
			return res.StatusCode == status
		})
	}
	answers("/accounts/1", http.StatusOK)
	answers("/readyz", http.StatusOK)

	link, token, _ := strings.Cut(strings.Fields(Got(lines.ReadString('\n')))[3], "#token=")
	shows := func(path, want string) {
		testdb.Eventually(t, want, func() bool {
			answers("/export", http.StatusOK)
			req := Got(http.NewRequest(http.MethodGet, strings.TrimSuffix(link, "/poolgate/")+path, nil))
			req.Header.Set("Authorization", "Bearer "+token)
			res, err := http.DefaultClient.Do(req)
			Must(t, err)
			defer res.Body.Close()
			return strings.Contains(string(Got(io.ReadAll(res.Body))), want)
		})
	}
	shows("/poolgate/api/v1/status", `"budget":40`)
	shows("/poolgate/api/v1/pools/replica/status", `"max_statement_seconds":20`)
	shows("/metrics", `poolgate_max_conns{pool="replica"} 6`)
	stop()
	answers("/readyz", http.StatusServiceUnavailable)
	answers("/accounts/2", http.StatusOK)
	OK(t, <-done)
}
