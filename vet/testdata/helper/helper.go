// Package helper has functions that the analyzer sees only through facts.
package helper

import (
	"database/sql"
	"io"
	"net/http"
)

var Global *sql.DB

func CloseQuietly(c io.Closer) { _ = c.Close() }

func Abort(tx *sql.Tx) { _ = tx.Rollback() }

func Insert(tx *sql.Tx) error {
	_, err := tx.Exec("insert")
	return err
}

func In(tx *sql.Tx, stmt *sql.Stmt) *sql.Stmt {
	if tx != nil {
		return tx.Stmt(stmt)
	}
	return stmt
}

func Start(db *sql.DB) (*sql.Tx, error) { return db.Begin() }

func ReadAll[T any](rows *sql.Rows) (all []T, err error) {
	for rows.Next() {
		var v T
		if err := rows.Scan(&v); err != nil {
			return nil, err
		}
		all = append(all, v)
	}
	return all, rows.Err()
}

func Charge() { _, _ = http.Post("url", "", nil) }

func Audit() { _, _ = Global.Exec("insert") }

type DBTX interface {
	Exec(string, ...any) (sql.Result, error)
}

// Queries is shaped like the code that sqlc generates.
type Queries struct{ db DBTX }

func (q *Queries) WithTx(tx *sql.Tx) *Queries { return &Queries{db: tx} }

func (q *Queries) Insert() error { return Run(q.db) }

func Run(db DBTX) error {
	_, err := db.Exec("insert")
	return err
}
