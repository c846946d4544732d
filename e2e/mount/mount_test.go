package mount_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	_ "github.com/lib/pq"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	promgate "github.com/poolgate/poolgate/contrib/prometheus"
	"github.com/poolgate/poolgate/fleet"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/mount"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/sqlgate"
)

const token = "0123456789abcdef"

func openPools(t *testing.T, db *testdb.DB) (*pgxgate.Pool, *sqlgate.Pool) {
	shop := Got(pgxgate.Open(t.Context(), db.DSN(), poolgate.Config{MaxConns: 3}))
	audit := Got(sqlgate.Open("postgres", db.DSN(), poolgate.Config{MaxConns: 3}))
	t.Cleanup(func() { shop.Close(); audit.Close() })
	return shop, audit
}

// get returns the status and the body, or the error.
func get(url string) string {
	req := Got(http.NewRequest(http.MethodGet, "http://"+url, nil))
	req.Header.Set("Authorization", "Bearer "+token)
	req.Close = true
	res, err := http.DefaultClient.Do(req)
	if err != nil {
		return err.Error()
	}
	defer res.Body.Close()
	body, _ := io.ReadAll(res.Body)
	return fmt.Sprint(res.StatusCode, " ", string(body))
}

func await(t *testing.T, url, want string) {
	t.Helper()
	testdb.Eventually(t, url+" to give "+want, func() bool { return strings.Contains(get(url), want) })
}

// freeAddr returns a port that was free. It is below those that the system hands
// out, so no other test's server or client takes it meanwhile.
func freeAddr(t *testing.T, from int) string {
	for port := from + os.Getpid()%1000; port < from+2000; port++ {
		if l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			Must(t, l.Close())
			return l.Addr().String()
		}
	}
	t.Fatal("no port is free")
	return ""
}

func TestTheManualShowsTheseTenLines(t *testing.T) {
	_, body, _ := strings.Cut(string(Got(os.ReadFile("wiring_test.go"))), "error {\n\t")
	body = strings.NewReplacer("\n\t", "\n", "opsAddr", `":9090"`, "apiAddr", `":8080"`, "File: file", `File: "poolgate.yml"`).Replace(strings.TrimSuffix(body, "}\n"))
	Equal(t, "lines", strings.Count(body, "\n"), 10)
	Has(t, string(Got(os.ReadFile("../../docs/production.md"))), "```go\n"+body+"```")
}

func TestTenLinesWireTwoPoolsAndLoseNoRequestAtTheEnd(t *testing.T) {
	t.Setenv("POOLGATE_TOKEN", token)
	db := testdb.Postgres(t)
	db.Exec(t, "create table log (n int)")
	shop, audit := openPools(t, db)
	began, finish := make(chan struct{}), make(chan struct{})
	release := sync.OnceFunc(func() { close(finish) })
	defer release()
	mux := http.NewServeMux()
	mux.HandleFunc("/order", func(w http.ResponseWriter, _ *http.Request) {
		close(began)
		<-finish
		_, first := shop.DB().Exec("insert into log values (1)")
		_, second := audit.DB().Exec("insert into log values (2)")
		fmt.Fprint(w, errors.Join(first, second))
	})
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	api, ops, file := freeAddr(t, 21000), freeAddr(t, 23000), stage.File(t, "{max_conns: 7, pools: {audit: {max_conns: 2}}}")
	done := make(chan error, 1)
	go func() { done <- wire(ctx, shop, audit, mux, api, ops, file) }()

	await(t, api+"/", "404 page not found")
	Has(t, get(ops+"/metrics"), `poolgate_max_conns{pool="shop"} 7`, `poolgate_max_conns{pool="audit"} 2`, "go_goroutines")
	Has(t, get(ops+"/poolgate/"), "200 <!doctype html>")
	Has(t, get(ops+"/poolgate/api/v1/status"), `"pool":"shop","pools":["shop","audit"]`)
	Has(t, get(ops+"/livez")+get(ops+"/readyz"), "200 {\"status\":\"up\"}\n200 ")
	await(t, ops+"/healthz", `200 {"status":"up","pools":{"audit":{"status":"up"},"shop":{"status":"up"}}}`)
	Must(t, os.WriteFile(file, []byte("pools: {audit: {max_conns: 5}}"), 0o600))
	await(t, ops+"/poolgate/api/v1/pools/audit/status", `"mode":"enforce","max_conns":5`)

	answer := make(chan string, 1)
	go func() { answer <- get(api + "/order") }()
	<-began
	stop()
	await(t, ops+"/readyz", "503 {")
	release()
	Equal(t, "the answer", <-answer, "200 <nil>")
	OK(t, <-done)
	Equal(t, "rows", db.Int(t, "select count(*) from log"), 2)
	db.WaitBackends(t, 0)
	Has(t, get(ops+"/livez"), "refused")
}

func start(t *testing.T, cfg mount.Config, pools ...mount.Named) *mount.Service {
	cfg.Admin.Token = token
	ops, err := mount.Start(cfg, pools...)
	Must(t, err)
	t.Cleanup(func() { _ = ops.Shutdown(t.Context()) })
	return ops
}

func TestASecondPoolThatIsDownFailsHealthButNotReadiness(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	shop, _ := openPools(t, db)
	shop.Pgx()
	Must(t, shop.DB().Close()) // as a migration tool does
	relay, dsn := db.Relay(t)
	relay.Refuse(true)
	audit := Got(sqlgate.Open("postgres", dsn, poolgate.Config{}))
	server := httptest.NewServer(start(t, mount.Config{}, mount.Pool("shop", shop), mount.Pool("audit", audit)))
	defer server.Close()
	addr := server.Listener.Addr().String()
	testdb.Eventually(t, "only audit to be down", func() bool {
		reply := get(addr + "/healthz")
		return strings.HasPrefix(reply, "503") && strings.Contains(reply, `"audit":{"status":"down"`) && strings.Contains(reply, `"shop":{"status":"up"}`)
	})
	Has(t, get(addr+"/readyz"), "200")
}

func TestAShutdownOutOfTimeNamesTheHoldersAndClosesTheirConnections(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	shop, audit := openPools(t, db)
	ops := start(t, mount.Config{LameDuck: time.Hour}, mount.Pool("shop", shop), mount.Pool("audit", audit))
	Got(audit.DB().Begin())
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for range 2 {
		Says(t, ops.Shutdown(ctx), "the pool audit", "mount_test.go")
	}
	db.WaitBackends(t, 0)
}

func TestTheMainManagerServesAnotherPoolsFleetAndMetrics(t *testing.T) {
	t.Parallel()
	shop, audit := openPools(t, testdb.Postgres(t))
	ops := start(t, mount.Config{}, mount.Pool("shop", shop), mount.Pool("audit", audit))
	member := Got(fleet.Join(t.Context(), audit.Gate(), fleet.Config{Budget: 20, MaxInstances: 2, Lease: time.Minute, Manager: ops.Manager()}))
	defer member.Close()
	drain := config.Override{Kind: config.Drain, Author: config.Author{Owner: "on-call", Reason: "a test"}, Expires: time.Now().Add(time.Hour)}
	_, err := Got(ops.Manager().Of("audit")).Publish(t.Context(), drain)
	Must(t, err)
	Equal(t, "draining", fmt.Sprint(shop.Gate().Stats().Draining, audit.Gate().Stats().Draining), "false true")

	page := httptest.NewRecorder()
	promgate.NewCollector(audit.Gate(), promgate.Config{Manager: ops.Manager()}).Handler().ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/", nil))
	Has(t, page.Body.String(), `poolgate_draining{pool="audit"} 1`, `{kind="drain",pool="audit"} 1`)
}

func TestAnOperationsStatementLimitHoldsOnEveryHandle(t *testing.T) {
	t.Parallel()
	shop, audit := openPools(t, testdb.Postgres(t))
	const limit = "{operations: {slow: {max_statement: 300ms}}}"
	start(t, mount.Config{File: stage.File(t, "pools: {shop: "+limit+", audit: "+limit+"}")}, mount.Pool("shop", shop), mount.Pool("audit", audit))
	ctx := poolgate.WithOperation(context.Background(), "slow")
	const sleep = "select pg_sleep(20)"
	for _, db := range []*sql.DB{shop.DB(), audit.DB()} {
		_, err := db.ExecContext(ctx, sleep)
		Is(t, err, poolgate.ErrStatementLimit)
	}
	_, err := shop.Pgx().Exec(ctx, sleep)
	Is(t, err, context.DeadlineExceeded)
}

func TestAFailedStartLeavesThePoolsForAnother(t *testing.T) {
	t.Setenv("POOLGATE_TOKEN", "")
	shop, _ := openPools(t, testdb.Postgres(t))
	taken := Got(net.Listen("tcp", "127.0.0.1:0"))
	defer taken.Close()
	access, pool := admin.Config{Token: token}, mount.Pool("shop", shop)
	for fault, cfg := range map[string]mount.Config{
		"set POOLGATE_TOKEN": {}, "too short": {Admin: admin.Config{Token: "x"}}, "want zero or more": {Admin: access, Grace: -1},
		"Config.Addr": {Admin: access, Addr: taken.Addr().String()}, "unknown pool": {Admin: access, File: stage.File(t, "pools: {audit: {max_conns: 1}}")},
	} {
		_, err := mount.Start(cfg, pool)
		Says(t, err, fault)
	}
	_, err := mount.Start(mount.Config{Admin: access})
	Says(t, err, "no pool")
	_, err = mount.Start(mount.Config{Admin: access}, pool, mount.Pool("audit", (*sqlgate.Pool)(nil)))
	Says(t, err, `"audit" is nil`)
	Says(t, start(t, mount.Config{}, pool).Serve(t.Context(), &http.Server{Addr: taken.Addr().String()}), "address already in use")
}
