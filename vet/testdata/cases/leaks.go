package cases

import (
	"context"
	"database/sql"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"

	"example.com/shop/helper"
)

var flag bool

func scanFails(db *sql.DB) error {
	rows, err := db.Query("q") // want leak: rows from Query are not closed when the function returns at line 23
	if err != nil {
		return err
	}
	for rows.Next() {
		if err := rows.Scan(); err != nil {
			return err
		}
	}
	return rows.Err()
}

func discarded(db *sql.DB) error {
	db.QueryRow("update")        // want leak: row from QueryRow is not scanned
	_, err := db.Query("update") // want leak: rows
	return err
}

func deferredTooLate(db *sql.DB) (err error) {
	tx, err := db.Begin() // want leak: transaction from Begin is neither committed nor rolled back
	if err != nil {
		return err
	}
	if flag {
		return nil
	}
	defer func() { _ = tx.Rollback() }()
	return tx.Commit()
}

func helperOnlyBorrows(db *sql.DB) error {
	tx, err := helper.Start(db) // want leak: transaction from Start
	if err != nil {
		return err
	}
	if err := helper.Insert(tx); err != nil {
		return err
	}
	return tx.Commit()
}

func helperFailsMidway(db *sql.DB) ([]int, error) {
	rows, err := db.Query("q") // want leak: rows
	if err != nil {
		return nil, err
	}
	return helper.ReadAll[int](rows)
}

func callbackFails(db *sql.DB, f func(*sql.Tx) error) error {
	tx, err := db.Begin() // want leak: transaction
	if err != nil {
		return err
	}
	if err := f(tx); err != nil {
		return err
	}
	return tx.Commit()
}

func generatedQueries(db *sql.DB, q *helper.Queries) error {
	tx, err := db.Begin() // want leak: transaction
	if err != nil {
		return err
	}
	if err := q.WithTx(tx).Insert(); err != nil {
		return err
	}
	return tx.Commit()
}

func forever(db *sql.DB) {
	for {
		tx, err := db.Begin() // want leak: before the loop comes round again
		if err != nil || flag {
			continue
		}
		_ = tx.Commit()
	}
}

func statementAndConn(ctx context.Context, db *sql.DB) {
	stmt, _ := db.Prepare("q") // want leak: statement from Prepare is not closed
	_, _ = stmt.Exec()
	conn, _ := db.Conn(ctx) // want leak: connection from Conn is not given back
	_ = conn.PingContext(ctx)
}

func passedThrough(db *sql.DB, tx *sql.Tx) {
	stmt, _ := db.Prepare("q") // want leak: statement
	_, _ = helper.In(tx, stmt).Exec()
	stmt, _ = db.Prepare("q")
	_ = helper.In(nil, stmt).Close()
}

func unreadInTransaction(db *sql.DB) error {
	tx, _ := db.Begin()
	defer tx.Rollback()
	if _, err := tx.Query("update"); err != nil { // want leak: rows
		return err
	}
	return tx.Commit()
}

func withPgx(ctx context.Context, pool *pgxpool.Pool) {
	rows, _ := pool.Query(ctx, "q") // want leak: rows
	for rows.Next() {
		if flag {
			break
		}
	}
	conn, _ := pool.Acquire(ctx) // want leak: connection from Acquire
	_ = conn.Ping(ctx)
	batch := pool.SendBatch(ctx, &pgx.Batch{}) // want leak: batch results
	_, _ = batch.Exec()

	// Unlike database/sql, pgx does not end a transaction with its context.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	tx, _ := pool.Begin(ctx) // want leak: transaction
	_, _ = tx.Exec(ctx, "q")
}

func withSqlx(db *sqlx.DB) error {
	rows, _ := db.Queryx("q") // want leak: rows from Queryx
	rows.Next()
	tx := db.MustBegin() // want leak: transaction from MustBegin
	if err := tx.Get(nil, "q"); err != nil {
		return err
	}
	return tx.Commit()
}

type unit interface {
	Exec(string) error
	Commit() error
	Rollback() error
}

func wrappedTransaction(store interface{ Begin() (unit, error) }) error {
	tx, err := store.Begin() // want leak: transaction
	if err != nil {
		return err
	}
	return tx.Exec("q")
}

func silenced(db *sql.DB) {
	db.QueryRow("q") //poolgate:ignore on its own line
	db.QueryRow("q") // want leak: row
	//poolgate:ignore on the line above,
	// which may go on
	db.QueryRow("q")
	//poolgate:ignored is another word
	db.QueryRow("q") // want leak: row
}

var _, _ = helper.Global.Query("q") // want leak: rows

var migration = func(tx *sql.Tx) error {
	rows, _ := tx.Query("q") // want leak: rows
	rows.Next()
	return nil
}

type acquirer interface {
	Acquire(context.Context) (*pgxpool.Conn, error)
}

func throughInterface(ctx context.Context, pool acquirer) {
	conn, _ := pool.Acquire(ctx) // want leak: connection
	_ = conn.Ping(ctx)
}

func methodValue(db *sql.DB, read func(scan func(...any) error), try func(func() error)) {
	rows, _ := db.Query("q") // want leak: rows
	read(rows.Scan)
	rows, _ = db.Query("q")
	defer try(rows.Close)
}

func borrowedTransaction(get func() (*sql.Tx, error)) {
	tx, _ := get()
	rows, _ := tx.Query("q") // want leak: rows
	rows.Next()
}
