package compat

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/logger"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/internal/testkit/versus"
)

type Customer struct {
	ID       uint
	Name     string `gorm:"size:40;uniqueIndex"`
	Balance  int
	Invoices []Invoice
}

type Invoice struct {
	ID         uint
	CustomerID uint
	Cents      int64
}

func openGORM(t testing.TB, k handletest.Kind, db *sql.DB, prepare bool) *gorm.DB {
	t.Helper()
	dialector := postgres.New(postgres.Config{Conn: db, DriverName: k.Driver})
	if k == handletest.MySQL {
		dialector = mysql.New(mysql.Config{Conn: db})
	}
	orm, err := gorm.Open(dialector, &gorm.Config{PrepareStmt: prepare, Logger: logger.Discard})
	Must(t, err)
	return orm
}

func eachGORM(t *testing.T, kinds []handletest.Kind, test func(t *testing.T, k handletest.Kind, prepare bool)) {
	t.Parallel()
	for _, prepare := range []bool{false, true} {
		t.Run(fmt.Sprint("PrepareStmt=", prepare), func(t *testing.T) {
			handletest.Each(t, kinds, func(t *testing.T, k handletest.Kind) { test(t, k, prepare) })
		})
	}
}

func TestGORM(t *testing.T) {
	eachGORM(t, sqlServers, func(t *testing.T, k handletest.Kind, prepare bool) {
		sameAsPlain(t, k, func(db *sql.DB) []string {
			orm := openGORM(t, k, db, prepare).WithContext(t.Context())
			Must(t, orm.AutoMigrate(&Customer{}, &Invoice{}))
			Must(t, orm.AutoMigrate(&Customer{}, &Invoice{})) // reads column types this time
			Must(t, orm.Create(&Customer{Name: "first", Invoices: []Invoice{{Cents: 100}, {Cents: 250}}}).Error)
			seen := []string{describe(t, orm.Create(&Customer{Name: "first"}).Error), describe(t, orm.First(&Customer{}, 99).Error)}

			Must(t, orm.Transaction(func(tx *gorm.DB) error {
				seen = append(seen, describe(t, tx.Transaction(func(nested *gorm.DB) error {
					Must(t, nested.Create(&Customer{Name: "undone"}).Error)
					return errors.New("back to the savepoint")
				})))
				return tx.Create(&Customer{Name: "kept"}).Error
			}))
			handletest.Concurrently(t, 8, 5, func(int) error {
				return orm.Transaction(func(tx *gorm.DB) error {
					var c Customer
					if err := tx.Clauses(clause.Locking{Strength: "UPDATE"}).First(&c, 1).Error; err != nil {
						return err
					}
					return tx.Model(&c).Update("balance", c.Balance+1).Error
				})
			})
			Must(t, orm.Connection(func(pinned *gorm.DB) error {
				return errors.Join(pinned.Exec("create temporary table scratch (n int)").Error, pinned.Exec("insert into scratch values (1)").Error)
			}))

			var all []Customer
			Must(t, orm.Preload("Invoices").Order("id").Find(&all).Error)
			if len(all) != 2 || all[0].Balance != 40 || len(all[0].Invoices) != 2 {
				t.Errorf("got %+v; want two customers, the first with 40 and two invoices", all)
			}
			if inner, err := orm.DB(); inner != db {
				t.Errorf("DB returned another handle: %v", err)
			}
			return append(seen, fmt.Sprint(all))
		})
	})
}

func TestLeakBehindGORMNamesTheUsersLine(t *testing.T) {
	eachGORM(t, oneOfEachServer, func(t *testing.T, k handletest.Kind, prepare bool) {
		var l leaks
		_, dsn := k.NewDB(t)
		orm := openGORM(t, k, k.Open(t, dsn, l.config()).DB, prepare)
		Must(t, orm.AutoMigrate(&Customer{}))
		rows, err := orm.WithContext(l.here(t)).Model(&Customer{}).Where("balance > ?", 0).Rows()
		Must(t, err)
		defer rows.Close()
		tx := orm.WithContext(l.here(t)).Begin()
		Must(t, tx.Error)
		defer tx.Rollback()
		l.check(t)
	})
}

func TestRefusalReachesTheCallerOfGORM(t *testing.T) {
	eachGORM(t, oneOfEachServer, func(t *testing.T, k handletest.Kind, prepare bool) {
		_, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 1})
		orm := openGORM(t, k, h.DB, prepare)
		Must(t, orm.AutoMigrate(&Customer{}))
		held := h.Hold(t, 1)[0]
		ctx := handletest.Within(t, 100*time.Millisecond)
		Is(t, orm.WithContext(ctx).Find(&[]Customer{}).Error, poolgate.ErrOverloaded)
		held.Release()
		Must(t, orm.Find(&[]Customer{}).Error)
	})
}

// BenchmarkGORMCost compares GORM on a gated and on a plain pool. Run it with
// -benchtime 4s.
func BenchmarkGORMCost(b *testing.B) {
	const size, rows = 8, 100_000
	k := handletest.PgxDB
	db, dsn := k.NewDB(b)
	db.Exec(b, "create table customers (id bigint primary key, name text, balance bigint)")
	db.Exec(b, "insert into customers select n, 'customer ' || n, n from generate_series(1, $1::int) n", rows)
	db.Exec(b, "vacuum analyze customers")
	plain, gated := k.Plain(b, dsn, size), k.Open(b, dsn, poolgate.Config{MaxConns: size})
	for _, prepare := range []bool{false, true} {
		for _, work := range []struct{ rows, callers int }{{1, 1}, {1, 64}, {1, 640}, {1000, 1}, {10_000, 1}} {
			find := func(h *handletest.Handle) versus.Call {
				orm := openGORM(b, k, h.DB, prepare)
				return func(ctx context.Context, _ int) error {
					from := 1 + rand.N(rows-work.rows)
					return orm.WithContext(ctx).Find(&[]Customer{}, "id >= ? and id < ?", from, from+work.rows).Error
				}
			}
			b.Run(fmt.Sprintf("PrepareStmt=%v/rows=%d/callers=%d", prepare, work.rows, work.callers), func(b *testing.B) {
				versus.Run(b, work.callers, find(plain), find(gated))
			})
		}
	}
}
