package watch

import (
	"io"
	"net/netip"
	"strings"
	"testing"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/watch"
)

func TestBadFlagsAreNamedBeforeAnythingIsAttached(t *testing.T) {
	// Should a check fail, the cgroup that does not exist still stops the command.
	const fuse = "--cgroup=/no/such/group --to=127.0.0.1:1 --for=1s "
	for args, want := range map[string]string{
		"--cgroup=/no/such/group --to=":                          "--to is empty",
		"--cgroup=/no/such/group --dsn=":                         "--dsn is empty",
		"--cgroup=/no/such/group --to=db":                        "want HOST:PORT",
		"--cgroup=/no/such/group --to=65536":                     "want HOST:PORT",
		"--cgroup=/no/such/group --to=postgres://u:hunter2@db:1": "want HOST:PORT",
		"--cgroup=/no/such/group --dsn=u:hunter2@unix(/s)/db":    "Unix socket",
		"--cgroup=/no/such/group --max-open=5 --for=1s":          "a fuse needs --to or --dsn",
		"--cgroup=/no/such/group --max-rate=5 --to=1":            "a fuse needs --for",
		fuse + "--max-open=5 --for=25h":                          "within 24h",
		fuse + "--max-open=-1":                                   "--max-open is -1",
		fuse + "--max-rate=0":                                    "--max-rate is 0",
		fuse + "--max-rate=NaN":                                  "--max-rate is NaN",
		fuse + "--interval=1ms":                                  "--interval is 1ms",
		fuse + "--for=0s":                                        "--for is 0s",
		fuse + "--short=0s":                                      "--short is 0s",
	} {
		cmd := Command()
		cmd.SetArgs(strings.Fields(args))
		cmd.SetOut(io.Discard)
		cmd.SetErr(io.Discard)
		err := cmd.ExecuteContext(t.Context())
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %q and no password", args, err, want)
		}
	}
}

func TestTextShowsEachFigureAndKeepsNamesInert(t *testing.T) {
	to := netip.MustParseAddrPort("[::1]:5432")
	rows := make([]watch.Row, mostRows+3)
	rows[0] = watch.Row{
		PID: 7, Process: "a\x1b[2J\tb", Destination: to, Open: 11, ConnectsPerSecond: 12.5,
		Latency: &watch.Latency{P50: 0.25, P99: 3}, Failures: watch.Failures{Refused: 2, NoLocalPort: 1},
		ResetsReceived: 4, ResetsSent: 1, BlockedSends: 6, ShortLived: 8, FuseRefused: 9,
	}
	text := strings.Join(strings.Fields(render(watch.Report{
		Rows:            rows,
		Ports:           []watch.Ports{{Source: to.Addr(), Destination: to, Used: 30, TimeWait: 19, Range: 100}},
		Listeners:       []watch.Listener{{Address: to, Queued: 3, Backlog: 2, Drops: 14}},
		ListenOverflows: 15,
		Fuse:            &watch.FuseStatus{Open: 11, Refused: 9},
		Unseen:          []string{"something"},
	})), " ")
	for _, want := range []string{
		`7 a\x1b[2J\tb [::1]:5432 11 12.5 0.25 3.00 3 5 6 8 (9 refused by the fuse, 2 refused by the peer, 1 found no local port)`,
		"3 more rows", "30 of 100 (19 in TIME_WAIT)", "3 queued, backlog 2, 14 dropped", "all ports: 15",
		"Fuse: 11 open, 9 refused", "Not seen: something",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in: %s", want, text)
		}
	}
}
