// Command example runs a small wallet service on poolgate. With no flags it
// starts a throwaway PostgreSQL and a replica, and removes them when it stops.
package main

import (
	"context"
	"crypto/rand"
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
	flags.StringVar(&cfg.Mount.Addr, "admin", "127.0.0.1:0", "`address` of the admin page and the metrics (port 0 picks a free one)")
	flags.StringVar(&cfg.Mount.File, "config", "", "a config `file` such as poolgate.yml, reloaded when it changes")
	flags.DurationVar(&cfg.Mount.LameDuck, "lame-duck", 0, "how long to go on serving, unready, after a signal")
	flags.StringVar(&cfg.DSN, "dsn", "", "a PostgreSQL database to create tables in (default: a throwaway server)")
	flags.StringVar(&cfg.ReplicaDSN, "replica-dsn", "", "a streaming replica of -dsn")
	flags.IntVar(&cfg.MaxConns, "conns", 10, "the size of the pool")
	flags.IntVar(&cfg.Fleet.Budget, "fleet-budget", 0, "connections that all instances on -dsn may have together (default: no fleet)")
	flags.IntVar(&cfg.Fleet.MaxInstances, "fleet-instances", 4, "the most instances that share -fleet-budget")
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
	case cfg.Mount.Addr == "":
		return errors.New("-admin needs an address")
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
	fragment := ""
	if os.Getenv("POOLGATE_TOKEN") == "" { // one for this run, printed for whoever started it
		cfg.Mount.Admin.Token = rand.Text()
		fragment = "#token=" + cfg.Mount.Admin.Token
	}
	service, err := wallet.Open(ctx, cfg)
	if err != nil {
		return err
	}
	fmt.Fprintf(stdout, "serving http://%s and gRPC on %s\nadmin page on http://%s/poolgate/%s\n", httpListener.Addr(), grpcListener.Addr(), service.Ops.Addr(), fragment)
	return serve(ctx, service, httpListener, grpcListener)
}

// serve runs both servers until ctx ends or one fails. They are the last to be
// given to OnShutdown, and so the first to stop.
func serve(ctx context.Context, service *wallet.Service, httpListener, grpcListener net.Listener) error {
	web := &http.Server{Handler: service.HTTP, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute}
	service.Ops.OnShutdown(web.Shutdown)
	service.Ops.OnShutdown(func(ctx context.Context) error {
		defer context.AfterFunc(ctx, service.GRPC.Stop)()
		service.GRPC.GracefulStop()
		return nil
	})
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
		return service.Close()
	})
	return group.Wait()
}
