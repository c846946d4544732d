// Command example runs a small wallet service on poolgate. With no flags it
// starts a throwaway PostgreSQL and a replica, and removes them when it stops.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/poolgate/poolgate/example/operate"
	"github.com/poolgate/poolgate/example/wallet"
	"github.com/poolgate/poolgate/lab/server"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "wallet:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	cfg := wallet.Config{Logger: slog.New(slog.NewTextHandler(stderr, nil))}
	flags := flag.NewFlagSet("wallet", flag.ContinueOnError)
	flags.SetOutput(stderr)
	httpAddr := flags.String("http", "127.0.0.1:8080", "`address` of the HTTP API")
	grpcAddr := flags.String("grpc", "127.0.0.1:8081", "`address` of the gRPC API")
	adminAddr := flags.String("admin", "127.0.0.1:0", "`address` of the admin page and the metrics (port 0 picks a free one)")
	configFile := flags.String("config", "", "a config `file` such as poolgate.yml, reloaded when it changes")
	lameDuck := flags.Duration("lame-duck", 0, "how long to go on serving, unready, after a signal")
	flags.StringVar(&cfg.DSN, "dsn", "", "a PostgreSQL database to create tables in (default: a throwaway server)")
	flags.StringVar(&cfg.ReplicaDSN, "replica-dsn", "", "a streaming replica of -dsn")
	flags.IntVar(&cfg.MaxConns, "conns", 10, "the size of the pool")
	flags.DurationVar(&cfg.TransferDelay, "transfer-delay", 0, "time that each transfer sleeps in the database, to lower its capacity")
	flags.DurationVar(&cfg.ExportDelay, "export-delay", 0, "the same for each export")
	if err := flags.Parse(args); err != nil {
		return err
	}
	switch {
	case flags.NArg() > 0:
		return errors.New("it takes no arguments; give a database with -dsn")
	case cfg.DSN == "" && cfg.ReplicaDSN != "":
		return errors.New("-replica-dsn needs -dsn")
	}

	httpListener, err := net.Listen("tcp", *httpAddr)
	if err != nil {
		return fmt.Errorf("-http: %w", err)
	}
	defer httpListener.Close()
	grpcListener, err := net.Listen("tcp", *grpcAddr)
	if err != nil {
		return fmt.Errorf("-grpc: %w", err)
	}
	defer grpcListener.Close()
	adminListener, err := net.Listen("tcp", *adminAddr)
	if err != nil {
		return fmt.Errorf("-admin: %w", err)
	}
	defer adminListener.Close()

	if cfg.DSN == "" {
		primary, err := server.StartPostgres(ctx, nil)
		if err != nil {
			return fmt.Errorf("%w; or give a database with -dsn", err)
		}
		defer primary.Close()
		replica, err := primary.StartReplica(ctx)
		if err != nil {
			return err
		}
		defer replica.Close()
		cfg.DSN, cfg.ReplicaDSN = primary.DSN(), replica.DSN()
	}
	service, err := wallet.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer service.Close()
	ops, err := operate.Start(service, *configFile, adminListener)
	if err != nil {
		return err
	}
	defer ops.Close()
	fmt.Fprintf(stdout, "serving http://%s and gRPC on %s\nadmin page on %s\n", httpListener.Addr(), grpcListener.Addr(), ops.Link)
	return serve(ctx, service, ops.API, httpListener, grpcListener, *lameDuck)
}

// serve stops in the order that loses no request: unready first, then the
// listeners. The pool closes after it has returned.
func serve(ctx context.Context, service *wallet.Service, api http.Handler, httpListener, grpcListener net.Listener, lameDuck time.Duration) error {
	web := &http.Server{Handler: api, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return service.GRPC.Serve(grpcListener) })
	group.Go(func() error {
		if err := web.Serve(httpListener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	group.Go(func() error {
		<-ctx.Done()
		service.Health.Drain()
		time.Sleep(lameDuck)
		grace, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		defer context.AfterFunc(grace, service.GRPC.Stop)()
		defer service.GRPC.GracefulStop()
		return web.Shutdown(grace)
	})
	return group.Wait()
}
