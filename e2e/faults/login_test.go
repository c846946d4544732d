package faults

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/lib/pq"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/internal/pool/conns"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/sqlgate"
)

// vault holds the login that a user's connect hook looks up.
type vault struct {
	atomic.Pointer[server.Endpoint]
}

func (v *vault) set(e server.Endpoint) { v.Store(&e) }

// Connect makes vault a connector for lib/pq, which has no hook.
func (v *vault) Connect(ctx context.Context) (driver.Conn, error) {
	connector, err := pq.NewConnector(v.Load().DSN())
	if err != nil {
		return nil, err
	}
	return connector.Connect(ctx)
}

func (*vault) Driver() driver.Driver { return &pq.Driver{} }

// openWithVault opens a pool whose only source of a password is its hook.
func (r *rig) openWithVault(t *testing.T, user server.Endpoint, cfg poolgate.Config) (*Handle, *vault) {
	v := new(vault)
	v.set(user)
	user.Password = "stale"
	beforeConnect := func(_ context.Context, cc *pgx.ConnConfig) error {
		cc.Password = v.Load().Password
		return nil
	}
	var connector driver.Connector = v
	switch r.Kind {
	case Pgx, PgxDB:
		config := PgxConfig(t, user.DSN(), cfg.MaxConns)
		config.BeforeConnect = beforeConnect
		pool, err := pgxgate.New(t.Context(), config, r.log.Attach(cfg))
		return r.OfPgx(t, pool, err), v
	case Stdlib:
		config, err := pgx.ParseConfig(user.DSN())
		Must(t, err)
		connector = stdlib.GetConnector(*config, stdlib.OptionBeforeConnect(beforeConnect))
	case MySQL:
		config, err := mysql.ParseDSN(user.DSN())
		Must(t, err)
		Must(t, config.Apply(mysql.BeforeConnect(func(_ context.Context, c *mysql.Config) error {
			c.Passwd = v.Load().Password
			return nil
		})))
		connector, err = mysql.NewConnector(config)
		Must(t, err)
	}
	pool, err := sqlgate.New(connector, r.log.Attach(cfg))
	return r.OfSQL(t, pool, err), v
}

func TestCredentialsRotateWithNoFailedCall(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		const size = 3
		var rotating sync.RWMutex
		user := r.asUser(t)
		h, v := r.openWithVault(t, user, poolgate.Config{MaxConns: size, Conns: poolgate.ConnConfig{MaxLifetime: time.Second}})
		callers := StartCrowd(t, 2*size, func() error {
			// As on a bare pool, a dial that has read the old password fails.
			rotating.RLock()
			defer rotating.RUnlock()
			return h.Exec(context.Background(), r.Sleep(30*time.Millisecond))
		})
		for range 2 {
			callers.AwaitServed(t, size)
			rotating.Lock()
			testdb.Eventually(t, "the dials to end", func() bool { return h.Gate.Stats().Conns.Connecting == 0 })
			user = r.db.RotatePassword(t, user)
			v.set(user)
			rotating.Unlock()
			retired := h.Gate.Stats().Conns.ClosedLifetime
			testdb.Eventually(t, "a new generation", func() bool { return h.Gate.Stats().Conns.ClosedLifetime >= retired+size })
		}
		callers.AwaitServed(t, size)
		Must(t, callers.Stop())
	})
}

func TestLiveConnectionsServeWhileThePasswordIsStale(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		old := r.asUser(t)
		h, v := r.openWithVault(t, old, poolgate.Config{MaxConns: 4})
		h.Warm(t, 2)
		rotated := r.db.RotatePassword(t, old)
		onlyDialsFail(t, r, h, "password", func() { v.set(rotated) })
		if lines := r.log.With(old.Password); len(lines) > 0 {
			t.Errorf("the password was logged: %s", lines)
		}
	})
}

type rejectKey struct{}

// picky is a connector that turns down the dials of some callers.
type picky struct{ *vault }

func (p picky) Connect(ctx context.Context) (driver.Conn, error) {
	if err, ok := ctx.Value(rejectKey{}).(error); ok {
		return nil, err
	}
	return p.vault.Connect(ctx)
}

// database/sql dials three times for one call that meets ErrBadConn.
func TestOneCallersRejectedDialsRefuseNobody(t *testing.T) {
	each(t, []Kind{Pq}, func(t *testing.T, r *rig) {
		v := new(vault)
		v.set(r.asUser(t))
		pool, err := sqlgate.New(picky{v}, r.log.Attach(poolgate.Config{MaxConns: 2}))
		h := r.OfSQL(t, pool, err)
		for _, rejection := range []error{errors.New("no such tenant"), driver.ErrBadConn} {
			for range 5 {
				err := h.Exec(context.WithValue(t.Context(), rejectKey{}, rejection), "select 1")
				if !errors.Is(err, rejection) || ReasonOf(err) != "" {
					t.Fatalf("got %v; want the connector's %q", err, rejection)
				}
			}
		}
		Must(t, h.Exec(t.Context(), "select 1"))
	})
}

func TestControlConnectionRunsTheUsersHooks(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		h, _ := r.openWithVault(t, r.asUser(t), poolgate.Config{MaxConns: 1})
		h.Hold(t, 1)
		control, err := conns.Control(h.Gate)
		Must(t, err)
		Must(t, control.PingContext(t.Context()))
		if s := h.Gate.Stats().Conns; s.Open != 1 || s.Control != 1 || r.db.Backends(t) != 2 {
			t.Errorf("%+v; want the control connection reported outside the cap", s)
		}
		h.Close()
		r.db.WaitBackends(t, 0)
	})
}

func TestControlDSNStopsStatementsOfAUserAtItsConnectionLimit(t *testing.T) {
	each(t, []Kind{MySQL}, func(t *testing.T, r *rig) {
		r.lockAccount(t)
		r.limitConnections(t, r.asUser(t), 1)
		h := r.open(t, poolgate.Config{MaxConns: 1, Conns: poolgate.ConnConfig{ControlDSN: r.db.DSN()}})
		h.Warm(t, 1)
		abandon := r.running(t, h, bump)
		abandon()
		testdb.Within(t, time.Second+slack, "the update to stop", func() bool { return r.db.Running(t) == 0 })
		Must(t, h.Exec(t.Context(), "select 1"))
	})
}

// tryDSN returns the error of opening a pool and running one statement.
func (r *rig) tryDSN(t *testing.T, dsn string) error {
	cfg := r.log.Attach(poolgate.Config{})
	if r.Kind == Pgx {
		pool, err := pgxgate.Open(t.Context(), dsn, cfg)
		if err != nil {
			return err
		}
		defer pool.Close()
		return pool.Pgx().Ping(t.Context())
	}
	pool, err := sqlgate.Open(r.Driver, dsn, cfg)
	if err != nil {
		return err
	}
	defer pool.Close()
	return pool.DB().PingContext(t.Context())
}

func TestConnectionStringsConnectOrNameTheFix(t *testing.T) {
	each(t, []Kind{Pgx, Stdlib, Pq, MySQL}, func(t *testing.T, r *rig) {
		const head, tail = "Wombat", "Quokka"
		user := r.asUser(t)
		host, port, err := net.SplitHostPort(user.Addr)
		Must(t, err)
		scheme, query, alter := "postgres", "?sslmode=disable", "alter role %s password '%s'"
		if r.Kind == MySQL {
			scheme, query, alter = "mysql", "", "alter user %s identified by '%s'"
		}
		asURL := func(password string) string {
			return fmt.Sprintf("%s://%s:%s@%s/%s%s", scheme, user.User, password, user.Addr, user.Database, query)
		}
		asNative := func(password string) string {
			if r.Kind == MySQL {
				return fmt.Sprintf("%s:%s@tcp(%s)/%s", user.User, password, user.Addr, user.Database)
			}
			return fmt.Sprintf("host=%s port=%s user=%s password=%s dbname=%s sslmode=disable", host, port, user.User, password, user.Database)
		}
		// An empty fix means that the string must connect.
		check := func(dsn, fix string) {
			t.Helper()
			err := r.tryDSN(t, dsn)
			if (err == nil) != (fix == "") || err != nil && !strings.Contains(err.Error(), fix) {
				t.Errorf("%s: got %v; want the fix %q", dsn, err, fix)
			}
			if printed := fmt.Sprint(err, r.log.With()); strings.Contains(printed, head) || strings.Contains(printed, tail) {
				t.Errorf("%s: part of the password is in %s", dsn, printed)
			}
		}
		for middle, fix := range map[string]string{"#@%": "", "/": "%2F", "?": "%3F"} {
			password := head + middle + tail
			r.db.Exec(t, fmt.Sprintf(alter, user.User, password))
			if middle == "?" && (r.Kind == Pgx || r.Kind == Stdlib) {
				fix = "" // pgx reads a login up to the first '/'
			}
			check(asURL(password), fix)
			check(asNative(password), "")
			check(" "+asURL(url.QueryEscape(password))+"\r\n", "")
		}
		check(asURL(head+"#wrong@"+tail), "password")
		if r.Kind == MySQL {
			return
		}
		check(asNative(head+" "+tail), "single quotes")
		fix := "pool_max_conns" // as with sql.Open, the server is sent it as a setting
		if r.Kind == Pgx {
			fix = ""
		}
		r.db.Exec(t, fmt.Sprintf(alter, user.User, head+tail))
		check(asURL(head+tail)+"&pool_max_conns=many", "pool_max_conns")
		check(asURL(head+tail)+"&pool_max_conns=7", fix)
	})
}

func TestEnvironmentAloneConnects(t *testing.T) {
	db := testdb.Postgres(t)
	host, port, err := net.SplitHostPort(db.Addr)
	Must(t, err)
	for name, value := range map[string]string{
		"PGHOST": host, "PGPORT": port, "PGUSER": db.User, "PGPASSWORD": db.Password, "PGDATABASE": db.Database, "PGSSLMODE": "disable",
	} {
		t.Setenv(name, value)
	}
	together(t, Postgres, func(t *testing.T, k Kind) {
		Equal(t, "the database", k.Open(t, "", poolgate.Config{}).MustText(t, "select current_database()"), db.Database)
	})
	Equal(t, "MaxConns", Pgx.Open(t, "pool_max_conns=7", poolgate.Config{}).Gate.Stats().MaxConns, 7)
}
