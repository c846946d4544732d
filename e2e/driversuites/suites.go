package main

import "context"

// A suite is the tests of one package of a driver.
type suite struct {
	name   string
	module string
	dir    string // of the package, in the module

	// reviewed is the version whose tests were read for leftOut. Before you
	// change it, read the new version's tests and examples for addresses, ports
	// and host names, and for constructors that rewrite.go does not know.
	reviewed string

	helpers  []string // files beside the package's tests that open pools
	observer string   // a test file that stays bare: its pool only inspects the server
	shims    []string // the files of the shim that the module can compile

	// serve starts a server for the copy of the module in dir.
	serve func(ctx context.Context, dir string) (*backend, error)

	// leftOut names the tests that never run, because they would reach
	// something other than our servers and their own mocks, or fail at random.
	leftOut map[string]string
	// mayDiffer names the tests that pass bare and not gated. The only good
	// reasons are a refusal under overload, the grace, a case where the bare pool
	// loses, doubles or leaks data, and the counters of Stats and Stat.
	mayDiffer map[string]string
}

const (
	pgxModule   = "github.com/jackc/pgx/v5"
	pgxReviewed = "v5.14.1"
)

const skipsOnKill = "skips itself, since the cancelled insert that the bare pool leaks is stopped and never commits"

var suites = []suite{
	{
		name: "pgxpool", module: pgxModule, dir: "pgxpool", reviewed: pgxReviewed,
		shims: []string{"sql.go", "pgx.go"},
		serve: servePgx,
		mayDiffer: map[string]string{
			"TestConnectEagerlyReachesMinPoolSize":       "reads Stat's count of acquires",
			"TestPoolAcquireCanceledDuringPingKeepsConn": "reads Stat's count of new connections",
			"TestPoolAcquireDestroysExpiredIdleConn":     "reads Stat's count of expired connections",
			"TestPoolAcquirePingTimeout":                 "reads Stat's total, which still has the connection that is closing",
			"TestPoolBackgroundChecksMinConns":           "reads Stat's count of new connections",
			"TestPoolBackgroundChecksMaxConnIdleTime":    "reads Stat's counts of new and idled-out connections",
			"TestPoolBackgroundChecksMaxConnLifetime":    "reads Stat's counts of new and expired connections",
		},
	},
	{
		name: "stdlib", module: pgxModule, dir: "stdlib", reviewed: pgxReviewed,
		shims:     []string{"sql.go", "pgx.go"},
		serve:     servePgx,
		mayDiffer: map[string]string{"TestCheckIdleConn": "reads Stats' count of open connections"},
		leftOut: map[string]string{
			"TestQuerySimpleProtocolReadyWithoutResult": "looks up localhost",
		},
	},
	{
		name: "mysql", module: "github.com/go-sql-driver/mysql", reviewed: "v1.11.0",
		shims: []string{"sql.go"},
		serve: serveMySQL,
		mayDiffer: map[string]string{
			"TestContextCancelExec": skipsOnKill, "TestContextCancelStmtExec": skipsOnKill,
			"TestContextCancelQuery": skipsOnKill, "TestContextCancelStmtQuery": skipsOnKill,
		},
		leftOut: map[string]string{
			"TestConnectorReturnsTimeout": "dials a public address",
		},
	},
	{
		name: "pq", module: "github.com/lib/pq", reviewed: "v1.12.3",
		helpers:   []string{"internal/pqtest/pqtest.go"},
		observer:  "pq_test.go",
		shims:     []string{"sql.go"},
		serve:     servePq,
		mayDiffer: map[string]string{"TestUnexpectedEOF": "wants a sent statement to be sent again, which can double a write"},
		leftOut: map[string]string{
			"TestOpen":                 "dials the broadcast address",
			"TestConnectMulti":         "dials the broadcast address",
			"TestSSLMode":              "looks up postgres and postgres-invalid",
			"TestSSLSNI":               "looks up localhost and postgres-invalid",
			"TestSSLDefaults":          "looks up postgres",
			"TestSSLRootCA":            "looks up postgres",
			"Example_openConfig":       "dials localhost:5432",
			"ExampleNewConnector":      "names the host postgres",
			"ExampleRegisterTLSConfig": "names the host postgres",

			"TestSSLClientCertificateIntermediate": "races with a reset by the server, and fails one run in three on any pool",
		},
	},
}
