package compat

import (
	"database/sql"
	"errors"
	"fmt"
	"testing"
	"testing/fstest"

	"github.com/golang-migrate/migrate/v4"
	"github.com/golang-migrate/migrate/v4/database"
	migratemysql "github.com/golang-migrate/migrate/v4/database/mysql"
	migratepgx "github.com/golang-migrate/migrate/v4/database/pgx/v5"
	migratepq "github.com/golang-migrate/migrate/v4/database/postgres"
	"github.com/golang-migrate/migrate/v4/source/iofs"
	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/lock"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/pgxgate"
)

func files(texts map[string]string) fstest.MapFS {
	fs := fstest.MapFS{}
	for name, text := range texts {
		fs[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return fs
}

func TestGoose(t *testing.T) {
	handletest.Each(t, sqlServers, func(t *testing.T, k handletest.Kind) {
		sameAsPlain(t, k, func(db *sql.DB) []string {
			locker, err := lock.NewPostgresSessionLocker()
			Must(t, err)
			dialect, index, options := goose.DialectPostgres, "index concurrently", []goose.ProviderOption{goose.WithSessionLocker(locker)}
			if k == handletest.MySQL {
				dialect, index, options = goose.DialectMySQL, "index", nil
			}
			provider, err := goose.NewProvider(dialect, db, files(map[string]string{
				"1_table.sql": "-- +goose Up\ncreate table t (n int);\ninsert into t values (1);\n-- +goose Down\ndrop table t;\n",
				"2_index.sql": "-- +goose NO TRANSACTION\n-- +goose Up\ncreate " + index + " by_n on t (n);\n",
				"3_typo.sql":  "-- +goose Up\ninsert into t values (2);\ninsert into t values (3, 3);\n",
			}), options...)
			Must(t, err)
			_, typo := provider.Up(t.Context())
			version, err := provider.GetDBVersion(t.Context())
			var rows int
			if Must(t, errors.Join(err, db.QueryRow("select count(*) from t").Scan(&rows))); version != 2 || rows != 1 {
				t.Errorf("version %d with %d rows; want the third migration rolled back", version, rows)
			}
			undone, err := provider.DownTo(t.Context(), 0)
			Must(t, errors.Join(err, provider.Close()))
			return []string{describe(t, typo), fmt.Sprint(len(undone))}
		})
	})
}

func newMigrate(t *testing.T, k handletest.Kind, db *sql.DB) *migrate.Migrate {
	t.Helper()
	var target database.Driver
	var err error
	switch k {
	case handletest.MySQL:
		target, err = migratemysql.WithInstance(db, &migratemysql.Config{})
	case handletest.Pq:
		target, err = migratepq.WithInstance(db, &migratepq.Config{})
	default:
		target, err = migratepgx.WithInstance(db, &migratepgx.Config{})
	}
	Must(t, err)
	source, err := iofs.New(files(map[string]string{
		"1_table.up.sql": "create table t (n int)",
		"2_row.up.sql":   "insert into t values (1)",
		"3_typo.up.sql":  "insert into t values (3, 3)",
	}), ".")
	Must(t, err)
	m, err := migrate.NewWithInstance("iofs", source, k.Driver, target)
	Must(t, err)
	return m
}

// golang-migrate pins a connection for its lock, asserts the driver's error
// types, and closes the handle that it was given.
func TestGolangMigrate(t *testing.T) {
	handletest.Each(t, sqlServers, func(t *testing.T, k handletest.Kind) {
		sameAsPlain(t, k, func(db *sql.DB) []string {
			m := newMigrate(t, k, db)
			typo := m.Up()
			version, dirty, err := m.Version()
			if Must(t, err); version != 3 || !dirty {
				t.Errorf("version %d, dirty %v; want the third migration to have failed", version, dirty)
			}
			Must(t, m.Drop())
			// On PostgreSQL, the type of the error tells it that its table is gone.
			if _, _, err := m.Version(); errors.Is(err, migrate.ErrNilVersion) == (k == handletest.MySQL) {
				t.Errorf("Version after Drop: %v", err)
			}
			Must(t, errors.Join(m.Close()))
			return []string{describe(t, typo), describe(t, db.Ping())}
		})
	})
}

func TestPgxHandleOutlivesTheMigrationThatClosedDB(t *testing.T) {
	t.Parallel()
	_, dsn := handletest.Pgx.NewDB(t)
	pool, err := pgxgate.Open(t.Context(), dsn, poolgate.Config{MaxConns: 2})
	Must(t, err)
	defer pool.Close()
	m := newMigrate(t, handletest.PgxDB, pool.DB())
	Must(t, m.Migrate(2))
	Must(t, errors.Join(m.Close()))
	Equal(t, "the migration's row", handletest.WrapPgx(pool.Pgx()).MustInt(t, "select n from t"), 1)
}
