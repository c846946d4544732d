package inspect

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/poolgate/poolgate/internal/pool/activity"
)

const consoleDatabase = "pgbouncer"

// Pooler is one PgBouncer.
type Pooler struct {
	Addr       string
	MaxClients int
	// TracksPrepared is true if max_prepared_statements is above zero.
	TracksPrepared bool
	Pools          []*Pool
	// Clients holds the address of each client but the console's.
	Clients []string

	at time.Time
	// transactions is a total for each database.
	transactions activity.Row
}

// Pool is PgBouncer's connections for one database and user.
type Pool struct {
	Database, User, Mode string
	Size                 int
	// Running counts the servers that a client has, and Waiting the clients
	// that want one.
	Servers, Running, Waiting int
	LongestWait               Seconds
	Paused                    bool
	// Backends are those of the snapshot's server.
	Backends []*Backend

	links map[uint64]string // a server's pid, and its client's address if it has one
}

// Name is the pool's database and user.
func (p *Pool) Name() string { return p.Database + "/" + p.User }

func samplePooler(ctx context.Context, console *pgSession) (*Pooler, error) {
	shown := map[string][]activity.Row{}
	for _, what := range []string{"config", "databases", "users", "pools", "stats", "clients", "servers"} {
		sets, err := console.exec(ctx, "show "+what)
		if err != nil {
			return nil, fmt.Errorf("show %s: %w", what, err)
		}
		shown[what] = slices.DeleteFunc(slices.Concat(sets...), func(r activity.Row) bool { return r["database"] == consoleDatabase })
	}
	return newPooler(console.address(), shown), nil
}

// newPooler takes the rows of each SHOW command.
func newPooler(addr string, shown map[string][]activity.Row) *Pooler {
	config := activity.Pivot(shown["config"], "key", "value")
	p := &Pooler{
		Addr: addr, MaxClients: config.Int("max_client_conn"), TracksPrepared: config.Int("max_prepared_statements") > 0,
		at: time.Now(), transactions: activity.Pivot(shown["stats"], "database", "total_xact_count"),
	}
	clients := map[string]string{}
	for _, r := range shown["clients"] {
		clients[r["ptr"]] = net.JoinHostPort(r["addr"], r["port"])
		p.Clients = append(p.Clients, clients[r["ptr"]])
	}
	// From version 1.23 a user's own pool_size replaces the database's.
	userSizes := map[string]string{}
	for _, r := range shown["users"] {
		userSizes[r["name"]] = strings.TrimSpace(r["pool_size"])
	}
	databases := map[string]activity.Row{}
	for _, r := range shown["databases"] {
		databases[r["name"]] = r
	}
	pools := map[[2]string]*Pool{}
	for _, r := range shown["pools"] {
		database := databases[r["database"]]
		pool := &Pool{
			Database: r["database"], User: r["user"], Mode: r["pool_mode"], Paused: database.Bool("paused"),
			Size:    int(activity.ParseID(cmp.Or(userSizes[r["user"]], database["pool_size"]))),
			Running: r.Int("sv_active"), Waiting: r.Int("cl_waiting"), LongestWait: Seconds(r.Float("maxwait")) + Seconds(r.Float("maxwait_us"))/1e6,
			links: map[uint64]string{},
		}
		p.Pools, pools[[2]string{pool.Database, pool.User}] = append(p.Pools, pool), pool
	}
	for _, r := range shown["servers"] {
		if pool := pools[[2]string{r["database"], r["user"]}]; pool != nil {
			pool.Servers++
			pool.links[r.ID("remote_pid")] = clients[r["link"]]
		}
	}
	return p
}
