package compat

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"testing"
	"time"
	_ "time/tzdata" // for a machine with no zone files

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"
	"github.com/riverqueue/river"
	"github.com/uptrace/bun"
	"github.com/uptrace/bun/dialect/pgdialect"
	"github.com/uptrace/bun/driver/pgdriver"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/sqlgate"
)

// These tests hold each recipe of docs/migrate.md against the library's own
// way to open a database.

var noon = time.Date(2024, 3, 1, 12, 0, 0, 0, time.UTC)

// timesOf describes how db reads and writes times, which depends on more of the DSN than a server sees.
func timesOf(t *testing.T, k handletest.Kind, db *sql.DB) string {
	query := "select timestamp '2024-03-01 12:00', timestamptz '2024-03-01 12:00', '2024-03-01 12:00+00'::timestamptz::text"
	var args []any
	if k == handletest.MySQL {
		query, args = "select timestamp '2024-03-01 12:00:00', date '2024-03-01', cast(? as char)", []any{noon}
	}
	var first, second time.Time
	var text string
	Must(t, db.QueryRow(query, args...).Scan(&first, &second, &text))
	return fmt.Sprint(first, "; ", second, "; ", text)
}

func gormView(t *testing.T, k handletest.Kind, dialector gorm.Dialector) string {
	orm, err := gorm.Open(dialector, &gorm.Config{Logger: logger.Discard})
	Must(t, err)
	db, err := orm.DB()
	Must(t, err)
	defer db.Close()
	return timesOf(t, k, db) + "; " + orm.ToSQL(func(tx *gorm.DB) *gorm.DB { return tx.Find(&[]Customer{}, "seen > ?", noon) })
}

func TestGORMRecipeForPostgresKeepsTheTimeZone(t *testing.T) {
	t.Parallel()
	k := handletest.PgxDB
	_, base := k.NewDB(t)
	for _, zone := range []string{"", "&TimeZone=Asia/Shanghai", "&timezone=America/New_York"} {
		dsn := base + zone
		config, err := pgxpool.ParseConfig(dsn)
		Must(t, err)
		params := config.ConnConfig.RuntimeParams
		location, err := time.LoadLocation(cmp.Or(params["TimeZone"], params["timezone"]))
		Must(t, err)
		config.AfterConnect = func(_ context.Context, conn *pgx.Conn) error {
			conn.TypeMap().RegisterType(&pgtype.Type{Name: "timestamp", OID: pgtype.TimestampOID, Codec: &pgtype.TimestampCodec{ScanLocation: location}})
			return nil
		}
		pool, err := pgxgate.New(t.Context(), config, poolgate.Config{MaxConns: 2})
		want := gormView(t, k, postgres.Open(dsn))
		Equal(t, "through the recipe", gormView(t, k, postgres.New(postgres.Config{Conn: k.OfPgx(t, pool, err).DB})), want)

		unhooked := gormView(t, k, postgres.New(postgres.Config{Conn: k.Open(t, dsn, poolgate.Config{}).DB}))
		if (unhooked == want) != (zone == "") {
			t.Errorf("with %q and no hook: %s; want the hook to matter just where there is a zone", zone, unhooked)
		}
	}
}

func TestGORMRecipeForMySQLKeepsTheLocation(t *testing.T) {
	t.Parallel()
	k := handletest.MySQL
	_, dsn := k.NewDB(t)
	dsn += "&parseTime=true&loc=Asia%2FShanghai"
	want := gormView(t, k, mysql.Open(dsn))
	Equal(t, "through the recipe", gormView(t, k, mysql.New(mysql.Config{Conn: k.Open(t, dsn, poolgate.Config{}).DB, DSN: dsn})), want)
	if gormView(t, k, mysql.New(mysql.Config{Conn: k.Open(t, dsn, poolgate.Config{}).DB})) == want {
		t.Error("the recipe no longer needs to pass the DSN")
	}
}

func TestSqlxRecipeKeepsTheTimeZone(t *testing.T) {
	handletest.Each(t, sqlServers, func(t *testing.T, k handletest.Kind) {
		_, dsn := k.NewDB(t)
		if k == handletest.MySQL {
			dsn += "&parseTime=true&loc=Asia%2FShanghai"
		} else {
			dsn += "&timezone=Asia/Shanghai"
		}
		view := func(db *sqlx.DB) string { return timesOf(t, k, db.DB) + db.Rebind("; ?") }
		own, err := sqlx.Connect(k.Driver, dsn)
		Must(t, err)
		defer own.Close()
		Equal(t, "through the recipe", view(sqlx.NewDb(k.Open(t, dsn, poolgate.Config{}).DB, k.Driver)), view(own))
	})
}

func TestBunRecipeKeepsTheTimeZoneAndTheListener(t *testing.T) {
	t.Parallel()
	k := handletest.Pq
	_, dsn := k.NewDB(t)
	connector := pgdriver.NewConnector(pgdriver.WithDSN(dsn + "&timezone=Asia/Shanghai"))
	view := func(inner *sql.DB) string {
		db := bun.NewDB(inner, pgdialect.New())
		defer db.Close()
		listener := pgdriver.NewListener(db)
		defer listener.Close()
		Must(t, listener.Listen(t.Context(), "news"))
		var payload string
		testdb.Eventually(t, "a notification", func() bool { // Listen does not wait for the server
			Must(t, pgdriver.Notify(t.Context(), db, "news", "hello"))
			_, payload, _ = listener.ReceiveTimeout(t.Context(), time.Second)
			return payload != ""
		})
		return timesOf(t, k, inner) + "; " + payload
	}
	pool, err := sqlgate.New(connector, poolgate.Config{MaxConns: 2})
	Equal(t, "through the recipe", view(k.OfSQL(t, pool, err).DB), view(sql.OpenDB(connector)))
}

// River encodes a job's arguments by the exec mode that the pool's Config shows.
func TestRiverRecipeKeepsTheExecMode(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"exec", "simple_protocol"} {
		db, dsn := handletest.Pgx.NewDB(t)
		h := handletest.Pgx.Open(t, dsn+"&default_query_exec_mode="+mode, poolgate.Config{MaxConns: 4})
		client := startRiver(t, db, h.Pgx, func(_ context.Context, job *river.Job[receipt]) error {
			Equal(t, mode+": the job's order", job.Args.Order, 7)
			return nil
		})
		_, err := client.Insert(t.Context(), receipt{7}, nil)
		Must(t, err)
		testdb.Eventually(t, "the job to complete", func() bool {
			db.Exec(t, `select pg_notify('public.river_insert', '{"queue":"default"}')`) // in case the listener was late
			return db.Int(t, "select count(*) from river_job where state = 'completed' and attempt = 1") == 1
		})
	}
}
