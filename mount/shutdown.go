package mount

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
)

// OnShutdown adds something that must stop before the pools do, such as a server,
// a worker or a fleet's member. The last one added stops first. If stop is still
// running a second after its context has ended, the shutdown goes on without it.
func (s *Service) OnShutdown(stop func(context.Context) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stops = append(s.stops, stop)
}

// Serve runs server until ctx ends, the process gets an interrupt or SIGTERM, or
// the server fails. It then calls [Service.Shutdown], in which the server stops
// first, and returns nil if all went well. A second signal ends the process.
// The server uses TLS if it has a TLSConfig, which must then hold the certificates.
func (s *Service) Serve(ctx context.Context, server *http.Server) error {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	s.mu.Lock()
	s.servers = append(s.servers, func(ctx context.Context) error {
		if err := server.Shutdown(ctx); err != nil {
			return errors.Join(fmt.Errorf("mount: requests were still running: %w", err), server.Close())
		}
		return nil
	})
	s.mu.Unlock()
	served := make(chan error, 1)
	go func() {
		defer stop()
		if server.TLSConfig != nil {
			served <- server.ListenAndServeTLS("", "")
		} else {
			served <- server.ListenAndServe()
		}
	}()
	select {
	case <-ctx.Done():
	case <-s.ended:
	}
	stop()
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.cfg.LameDuck+s.cfg.Grace)
	defer cancel()
	err := s.Shutdown(grace)
	_ = server.Close() // in case an earlier Shutdown did not know of it
	if failure := <-served; !errors.Is(failure, http.ErrServerClosed) {
		return errors.Join(failure, err)
	}
	return err
}

// Shutdown stops the process's work in the order that loses none. It turns unready
// and waits for Config.LameDuck, stops what [Service.OnShutdown] was given, shuts
// down the pools in the order in which they were named, and lastly stops the admin
// page and the config file.
//
// If ctx ends first it still does all that, and the pools take their connections
// back. A later call waits for the first, and returns the same error.
func (s *Service) Shutdown(ctx context.Context) error {
	s.shutdown.Do(func() {
		defer close(s.ended)
		s.checkers[0].Drain()
		select {
		case <-time.After(s.cfg.LameDuck):
		case <-ctx.Done():
		}
		var errs []error
		for stop := s.nextStop(); stop != nil; stop = s.nextStop() {
			errs = append(errs, await(ctx, stop))
		}
		// One at a time: an idle pool closes at once, and a transaction on the main one may yet need it.
		for _, p := range s.pools {
			if err := p.pool.Shutdown(ctx); err != nil {
				errs = append(errs, fmt.Errorf("mount: the pool %s: %w", p.name, err))
			}
		}
		s.shutdownErr = errors.Join(errs...)
		s.stopServing()
	})
	return s.shutdownErr
}

// nextStop takes the latest server, or else the latest of the rest. It returns nil if none is left.
func (s *Service) nextStop() (stop func(context.Context) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	list := &s.servers
	if len(*list) == 0 {
		list = &s.stops
	}
	if last := len(*list) - 1; last >= 0 {
		stop, *list = (*list)[last], (*list)[:last]
	}
	return stop
}

// overtime is what a stop gets once its context has ended. It may be waiting for
// a statement that only the closing of its pool will end.
const overtime = time.Second

func await(ctx context.Context, stop func(context.Context) error) error {
	stopped := make(chan error, 1)
	go func() { stopped <- stop(ctx) }()
	select {
	case err := <-stopped:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-stopped:
		return err
	case <-time.After(overtime):
		return fmt.Errorf("mount: a function given to OnShutdown was still running: %w", ctx.Err())
	}
}
