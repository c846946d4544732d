package server

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"syscall"
)

// Etcd is a throwaway etcd cluster of one member, without authentication. Of
// its Endpoint, only Addr is set.
type Etcd struct{ instance }

// StartEtcd starts a server and waits until it is healthy. The error matches
// *NotInstalledError if there is none to start. The caller must Close it.
func StartEtcd(ctx context.Context) (*Etcd, error) {
	program, err := find("etcd", "etcd-server", "/usr/local/bin", "/opt/homebrew/bin")
	if err != nil {
		return nil, err
	}
	e := &Etcd{instance{name: "etcd", ping: pingEtcd, stopSignal: syscall.SIGTERM, crashSignal: syscall.SIGKILL}}
	err = e.launch(ctx, "nobody", func() error {
		port, err := e.ports.reserve()
		client, peer := "http://"+e.Addr, "http://"+net.JoinHostPort(host, port)
		e.argv = []string{
			program, "--data-dir", e.path("data"), "--heartbeat-interval", "20", "--election-timeout", "200",
			"--listen-client-urls", client, "--advertise-client-urls", client,
			"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default=" + peer,
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return e, nil
}

func pingEtcd(ctx context.Context, e Endpoint) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+e.Addr+"/health", nil)
	if err != nil {
		return err
	}
	req.Close = true
	resp, err := new(http.Transport).RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("etcd's health is %s", resp.Status)
	}
	return nil
}
