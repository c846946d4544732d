package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestStartsWithItsOwnDatabaseAndIsUnreadyBeforeItStops(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	printed, stdout := io.Pipe()
	done := make(chan error, 1)
	go func() {
		done <- run(ctx, []string{"-http=127.0.0.1:0", "-grpc=127.0.0.1:0", "-lame-duck=2s"}, stdout, t.Output())
		stdout.Close()
	}()
	line, err := bufio.NewReader(printed).ReadString('\n')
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
	stop()
	answers("/readyz", http.StatusServiceUnavailable)
	answers("/accounts/2", http.StatusOK)
	OK(t, <-done)
}

func TestTheSampleConfigIsValid(t *testing.T) {
	text, err := strictyaml.ReadFile("poolgate.yml")
	if err == nil {
		_, err = config.Check("poolgate.yml", text)
	}
	OK(t, err)
}
