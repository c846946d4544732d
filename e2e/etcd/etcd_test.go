package etcd_test

import (
	"errors"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/poolgate/poolgate/contrib/etcd"
	"github.com/poolgate/poolgate/e2e/fleettest"
	"github.com/poolgate/poolgate/fleet"
	"github.com/poolgate/poolgate/fleet/storetest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

func connect(addr string) (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{Endpoints: []string{addr}, DialOptions: etcd.DialOptions()})
}

func TestMain(m *testing.M) {
	fleettest.Main(m, func(addr string) (fleet.Store, error) {
		client, err := connect(addr)
		return etcd.New(client, "/poolgate/"), err
	})
}

func start(t *testing.T) fleettest.Server {
	srv, err := server.StartEtcd(t.Context())
	if _, missing := errors.AsType[*server.NotInstalledError](err); missing {
		testdb.Missing(t, err)
	}
	Must(t, err)
	t.Cleanup(func() { Must(t, srv.Close()) })
	client, err := connect(srv.Addr)
	Must(t, err)
	t.Cleanup(func() { Must(t, client.Close()) })
	store := etcd.New(client, "/poolgate/")
	return fleettest.Server{Addr: srv.Addr, Control: srv, Store: store, Fork: func() fleettest.Server {
		// Like a cluster that is restored from a snapshot.
		restored := start(t)
		records, err := store.List(t.Context(), "")
		Must(t, err)
		Must(t, restored.Store.Put(t.Context(), records...))
		return restored
	}}
}

func TestStoreConforms(t *testing.T) {
	t.Parallel()
	storetest.Run(t, start(t).Store)
}

func TestRestartDoesNotProlongARecord(t *testing.T) {
	t.Parallel()
	const ttl = 4 * time.Second
	server := start(t)
	Must(t, server.Store.Put(t.Context(), fleet.Record{Key: "pause", Value: "1", TTL: ttl}))
	_, err := server.Store.List(t.Context(), "")
	Must(t, err)
	over := time.After(ttl + 1500*time.Millisecond)
	Must(t, server.Control.Stop(t.Context()))
	<-over
	Must(t, server.Control.Start(t.Context()))

	client, err := connect(server.Addr)
	Must(t, err)
	defer client.Close()
	// The leader's next round comes first, and then an instance that starts later.
	for _, store := range []fleet.Store{server.Store, etcd.New(client, "/poolgate/")} {
		var records []fleet.Record
		testdb.Eventually(t, "etcd to answer", func() bool {
			records, err = store.List(t.Context(), "")
			return err == nil
		})
		if len(records) > 0 {
			t.Errorf("%+v outlived its time", records)
		}
	}
}

func TestProcessesStayWithinTheBudget(t *testing.T) {
	t.Parallel()
	fleettest.Run(t, new(start(t)))
}
