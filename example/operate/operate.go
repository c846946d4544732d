// Package operate gives the wallet service its config file, admin page and metrics.
package operate

import (
	"crypto/rand"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	promgate "github.com/poolgate/poolgate/contrib/prometheus"
	"github.com/poolgate/poolgate/example/wallet"
)

// Operations is what an engineer on call needs of the service.
type Operations struct {
	// API is the service's handler, timed.
	API   http.Handler
	Link  string // to the admin page
	Close func()
}

// Start loads the config file, and serves the admin page and the metrics on
// a listener of their own, which the service's overload does not reach.
func Start(service *wallet.Service, file string, listener net.Listener) (*Operations, error) {
	link := fmt.Sprintf("http://%s/poolgate/", listener.Addr())
	token := os.Getenv("POOLGATE_TOKEN")
	if token == "" { // one for this run, printed for whoever started it
		token = rand.Text()
		link += "#token=" + token
	}
	manager, err := config.Manage(service.Gate, config.Options{File: file})
	if err != nil {
		return nil, err
	}
	page, err := admin.New(manager, admin.Config{Token: token})
	if err != nil {
		manager.Close()
		return nil, err
	}
	collector := promgate.NewCollector(service.Gate, promgate.Config{Manager: manager})
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector, promgate.NewPgxPoolCollector(service.Gate, nil))

	mux := http.NewServeMux()
	mux.Handle("/poolgate/", page)
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }() // it ends with Close
	return &Operations{API: collector.Instrument(service.HTTP), Link: link, Close: func() {
		server.Close()
		page.Close()
		manager.Close()
	}}, nil
}
