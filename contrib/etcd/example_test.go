package etcd_test

import (
	"context"
	"log"
	"os"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/contrib/etcd"
	"github.com/poolgate/poolgate/fleet"
	"github.com/poolgate/poolgate/pgxgate"
)

func ExampleNew() {
	ctx := context.Background()
	pool, err := pgxgate.Open(ctx, os.Getenv("DATABASE_URL"), poolgate.Config{MaxConns: 50})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	client, err := clientv3.New(clientv3.Config{Endpoints: []string{"etcd:2379"}, DialOptions: etcd.DialOptions()})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	member, err := fleet.Join(ctx, pool.Gate(), fleet.Config{Budget: 5000, MaxInstances: 1000, Store: etcd.New(client, "/poolgate/")})
	if err != nil {
		log.Fatal(err)
	}
	defer member.Close()
}
