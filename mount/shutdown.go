package mount

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"
)

// OnShutdown adds something that must stop before the pools do, such as a server,
// a worker or a fleet's member. The last one added stops first. stop must return
// soon after its context ends.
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
	s.OnShutdown(func(ctx context.Context) error {
		if err := server.Shutdown(ctx); err != nil {
			return errors.Join(fmt.Errorf("mount: requests were still running: %w", err), server.Close())
		}
		return nil
	})
	served := make(chan error, 1)
	go func() {
		defer stop()
		if server.TLSConfig != nil {
			served <- server.ListenAndServeTLS("", "")
		} else {
			served <- server.ListenAndServe()
		}
	}()
	<-ctx.Done()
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
// down the pools, and lastly stops the admin page and the config file.
//
// If ctx ends first it still does all that, and the pools take their connections
// back. A later call waits for the first, and returns the same error.
func (s *Service) Shutdown(ctx context.Context) error {
	s.shutdown.Do(func() {
		s.checkers[0].Drain()
		select {
		case <-time.After(s.cfg.LameDuck):
		case <-ctx.Done():
		}
		s.mu.Lock()
		stops := slices.Clone(s.stops)
		s.mu.Unlock()
		var errs []error
		for _, stop := range slices.Backward(stops) {
			errs = append(errs, stop(ctx))
		}
		s.shutdownErr = errors.Join(append(errs, s.shutDownPools(ctx))...)
		s.stopServing()
	})
	return s.shutdownErr
}

func (s *Service) shutDownPools(ctx context.Context) error {
	errs := make([]error, len(s.pools))
	var pools sync.WaitGroup
	for i, p := range s.pools {
		pools.Go(func() {
			if err := p.pool.Shutdown(ctx); err != nil {
				errs[i] = fmt.Errorf("mount: the pool %s: %w", p.name, err)
			}
		})
	}
	pools.Wait()
	return errors.Join(errs...)
}
