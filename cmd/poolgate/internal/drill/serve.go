package drill

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
)

// Tour is a minute in the life of a shop, for the admin page to show.
func Tour() scenario.Scenario {
	const ms, sec = time.Millisecond, time.Second
	return scenario.Scenario{
		Name: "tour", About: "A report turns slow, traffic surges, and an export floods the pool.",
		Pool: 20, Window: scenario.Span{Until: time.Minute}, Tail: sec,
		Streams: []scenario.Stream{{
			Name: "checkout", Class: string(poolgate.Critical), Deadline: 500 * ms,
			Rate: scenario.Steady(100.0), Hold: scenario.Steady(20 * ms),
		}, {
			Name: "browse", Site: 1, Deadline: 500 * ms,
			Rate: scenario.Steady(250.0).Then(26*sec, 1400).Then(38*sec, 250), Hold: scenario.Steady(20 * ms),
		}, {
			Name: "sales-report", Site: 2, Deadline: 3 * sec,
			Rate: scenario.Steady(30.0), Hold: scenario.Steady(30*ms).Then(6*sec, 1200*ms).Then(18*sec, 30*ms),
		}, {
			Name: "export", Site: 3, Class: string(poolgate.Batch), Deadline: 3 * sec,
			Rate: scenario.Steady(2.0).Then(44*sec, 60).Then(56*sec, 2), Hold: scenario.Steady(400 * ms),
		}},
	}
}

// Serve sends the scenarios through one gated pool again and again, and serves
// its admin handler on the listener, until ctx ends.
func (d Drill) Serve(ctx context.Context, listener net.Listener, out io.Writer) error {
	gated := load.GatedDB
	if d.Target.Kind() == load.PostgreSQL && d.Handle != SQL {
		gated = load.GatedPgx
	}
	for _, s := range d.Scenarios {
		if err := d.Target.db.Prepare(ctx, s); err != nil {
			return err
		}
	}
	// One pool takes the load of all instances.
	pool, err := load.Warm(ctx, d.Target.db, gated, scenario.Scenario{Pool: d.Scenarios[0].Pool})
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := pool.Gate().Update(func(c *poolgate.Config) { c.Logger = slog.New(slog.NewTextHandler(out, nil)) }); err != nil {
		return err
	}
	manager, err := config.Manage(pool.Gate(), config.Options{})
	if err != nil {
		return err
	}
	defer manager.Close()
	token := rand.Text()
	handler, err := admin.New(manager, admin.Config{Token: token, Instance: "drill"})
	if err != nil {
		return err
	}
	defer handler.Close()
	server := &http.Server{Handler: handler, ReadTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }() // it ends with Close
	defer server.Close()

	fmt.Fprintf(out, `Open http://%[1]s/#token=%[2]s
or, in another terminal:
  export POOLGATE_ADMIN=http://%[1]s POOLGATE_TOKEN=%[2]s
  poolgate ctl status
  poolgate ctl pause batch --for 30s -m "trying it"
Ctrl-C stops the load.
`, listener.Addr(), token)
	for round := 0; ctx.Err() == nil && err == nil; round++ {
		s := d.Scenarios[round%len(d.Scenarios)]
		fmt.Fprintf(out, "%s: %s\n", s.Name, s.About)
		if err = pool.Gate().Resize(s.Pool); err == nil {
			_, err = load.Send(ctx, d.Target.db, shop{pool}, s, load.Options{Seed: d.Seed + uint64(round)})
		}
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}
