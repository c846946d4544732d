package drill

import (
	"bufio"
	"context"
	"io"
	"strings"
	"testing"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestServeShowsAPoolUnderLoadUntilItIsStopped(t *testing.T) {
	t.Parallel()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	printed, out := io.Pipe()
	cmd := Command()
	cmd.SetArgs([]string{"--serve", "--sqlite", "--max-conns=4"})
	cmd.SetOut(out)
	done := make(chan error, 1)
	go func() {
		done <- cmd.ExecuteContext(ctx)
		out.Close()
	}()
	var link string
	for lines := bufio.NewScanner(printed); !strings.HasPrefix(link, "Open ") && lines.Scan(); {
		link = lines.Text()
	}
	go func() { _, _ = io.Copy(io.Discard, printed) }()
	url, token, found := strings.Cut(strings.TrimPrefix(link, "Open "), "#token=")
	if !found {
		t.Fatalf("no link: %v", <-done)
	}
	clients, err := adminclient.Targets{URLs: []string{url}, Token: token}.Clients(ctx)
	if err != nil {
		t.Fatal(err)
	}
	testdb.Eventually(t, "checkouts on the page", func() bool {
		s, _ := clients[0].Status(ctx)
		for _, op := range s.Operations {
			if op.Name == "checkout" && op.Total.Finished > 0 {
				return true
			}
		}
		return false
	})
	if stop(); <-done != nil {
		t.Error("stopping it is a failure")
	}
}
