package compat

import (
	"database/sql"
	"fmt"
	"testing"

	"github.com/jmoiron/sqlx"

	"github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

type item struct {
	ID    int            `db:"id"`
	Name  string         `db:"name"`
	Notes sql.NullString `db:"notes"`
}

func TestSqlx(t *testing.T) {
	handletest.Each(t, sqlServers, func(t *testing.T, k handletest.Kind) {
		sameAsPlain(t, k, func(inner *sql.DB) []string {
			const insert = "insert into items (id, name, notes) values (:id, :name, :notes)"
			db := sqlx.NewDb(inner, k.Driver)
			db.MustExec("create table items (id int primary key, name text, notes text)")
			_, err := db.NamedExec(insert, []item{{ID: 1, Name: "bolt"}, {2, "nut", sql.NullString{String: "M4", Valid: true}}})
			Must(t, err)
			_, err = db.NamedExec(insert, item{ID: 1})
			seen := []string{describe(t, err), describe(t, db.Get(&item{}, "select * from items where id = 99"))}

			named, err := db.PrepareNamed(insert)
			Must(t, err)
			defer named.Close()
			tx := db.MustBegin()
			tx.NamedStmt(named).MustExec(item{ID: 3, Name: "washer"})
			Must(t, tx.Commit())

			byID, err := db.Preparex(db.Rebind("select * from items where id = ?"))
			Must(t, err)
			defer byID.Close()
			handletest.Concurrently(t, 8, 5, func(int) error { return byID.Get(&item{}, 3) })

			query, args, err := sqlx.In("select * from items where id in (?) order by id", []int{1, 2, 3})
			Must(t, err)
			var items []item
			if Must(t, db.Select(&items, db.Rebind(query), args...)); len(items) != 3 {
				t.Errorf("got %v; want three items", items)
			}
			untyped, err := byID.QueryRowx(2).SliceScan()
			Must(t, err)
			return append(seen, fmt.Sprintf("%v %#v", items, untyped))
		})
	})
}

func TestLeakBehindSqlxNamesTheUsersLine(t *testing.T) {
	handletest.Each(t, oneOfEachServer, func(t *testing.T, k handletest.Kind) {
		var l leaks
		_, dsn := k.NewDB(t)
		db := sqlx.NewDb(k.Open(t, dsn, l.config()).DB, k.Driver)
		rows, err := db.NamedQueryContext(l.here(t), "select 0 + :id", item{ID: 1})
		Must(t, err)
		defer rows.Close()
		row := db.QueryRowxContext(l.here(t), "select 1")
		tx := db.MustBeginTx(l.here(t), nil)
		l.check(t)
		Must(t, row.Scan(new(int)))
		Must(t, tx.Rollback())
	})
}
