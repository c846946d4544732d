package drill

import (
	"bufio"
	"context"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestServeShowsAPoolUnderLoadUntilItIsStopped(t *testing.T) {
	t.Parallel()
	serveUntilSeen(t, map[string]string{"checkout": "shop.placeOrder (", "browse": "shop.listProducts ("})
	serveUntilSeen(t, map[string]string{"web": "load/sites.go:"}, "--scenario=surge")
}

// serveUntilSeen waits for each operation to show with its call site.
func serveUntilSeen(t *testing.T, sites map[string]string, args ...string) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	printed, out := io.Pipe()
	cmd := Command()
	cmd.SetArgs(append(args, "--serve", "--sqlite", "--max-conns=4"))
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
	for name, site := range sites {
		testdb.Eventually(t, name+" from "+site+" on the page", func() bool {
			s, _ := clients[0].Status(ctx)
			return slices.ContainsFunc(s.Operations, func(op adminapi.Operation) bool {
				return op.Name == name && op.Total.Finished > 0 && strings.Contains(op.Site, site)
			})
		})
	}
	if stop(); <-done != nil {
		t.Error("stopping it is a failure")
	}
}
