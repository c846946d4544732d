package cases

// Nothing in this file may be reported.

import (
	"context"
	"database/sql"
	"errors"
	"log"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"

	"example.com/shop/helper"
)

type store struct {
	db, other *sql.DB
	tx        *sql.Tx
	stmt      *sql.Stmt
	err       error
	atomic    bool
}

func readToTheEnd(db *sql.DB) {
	rows, err := db.Query("q")
	if err != nil {
		log.Fatal(err)
	}
	for rows.Next() {
		if err := rows.Scan(); err != nil {
			log.Fatal(err)
		}
	}
}

func failed(err error) bool { return err != nil }

func errorCheckedIndirectly(s *store) error {
	rows, err := s.db.Query("q")
	if errors.Is(err, sql.ErrNoRows) || failed(err) {
		return err
	}
	defer helper.CloseQuietly(rows)

	var tx *sql.Tx
	if tx, s.err = s.db.Begin(); s.err != nil {
		return s.err
	}
	defer helper.Abort(tx)
	return nil
}

func eitherQuery(db *sql.DB) (err error) {
	var rows *sql.Rows
	if flag {
		rows, err = db.Query("a")
	} else {
		rows, err = db.Query("b")
	}
	switch {
	case err == sql.ErrNoRows:
		return nil
	case err != nil:
		return err
	}
	defer rows.Close()
	return nil
}

func deferredFirst(db *sql.DB) (err error) {
	var tx *sql.Tx
	defer func() {
		if tx != nil {
			_ = tx.Rollback()
		}
	}()
	tx, err = db.Begin()
	return err
}

func beginsOnlyIfNeeded(db *sql.DB, tx *sql.Tx) error {
	own := false
	if tx == nil {
		tx, _ = db.Begin()
		own = true
	}
	if own {
		return tx.Commit()
	}
	return nil
}

func sameConditionTwice(s *store, ids []int) {
	var a, b *sql.Tx
	if s.atomic {
		a, _ = s.db.Begin()
	}
	if len(ids) > 1 {
		b, _ = s.other.Begin()
	}
	if s.atomic {
		_ = a.Commit()
	}
	if len(ids) <= 1 {
		return
	}
	_ = b.Commit()
}

func commitsInBatches(db *sql.DB, ids []int) {
	var tx *sql.Tx
	for range ids {
		if tx == nil {
			tx, _ = db.Begin()
		}
		if flag {
			_ = tx.Commit()
			tx = nil
		}
	}
	if tx != nil {
		_ = tx.Commit()
	}
}

func handedOn(s *store, c chan *sql.Tx, take func(*sql.Tx)) (*sql.Tx, func()) {
	s.stmt, _ = s.db.Prepare("q")
	a, _ := s.db.Begin()
	c <- a
	b, _ := s.db.Begin()
	take(b)
	d, _ := s.db.Begin()
	go helper.Abort(d)
	kept, _ := s.db.Prepare("q")
	e, _ := s.db.Begin()
	return e, func() { _, _ = kept.Exec() }
}

func (s *store) current() *sql.Tx { return s.tx }

func notOpenedHere(s *store) {
	tx := s.current()
	stmt, _ := tx.Prepare("q")
	_, _ = tx.Stmt(stmt).Exec()
}

func endedByContext(ctx context.Context, db *sql.DB) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	rows, err := tx.Query("q")
	if err != nil || rows.Next() {
		return err
	}
	return tx.Commit()
}

func closedAfterHelperFails(db *sql.DB) error {
	rows, err := db.Query("q")
	if err != nil {
		return err
	}
	if _, err := helper.ReadAll[int](rows); err != nil {
		return errors.Join(err, rows.Close())
	}
	return nil
}

func insideIterator(db *sql.DB, ids []int) error {
	tx, _ := db.Begin()
	for range slices.Values(ids) {
		if err := helper.Insert(tx); err != nil {
			return errors.Join(err, tx.Rollback())
		}
	}
	return tx.Commit()
}

func rowError(db *sql.DB) error {
	row := db.QueryRow("q")
	if err := row.Err(); err != nil {
		return err
	}
	return row.Scan()
}

func pgxClosesByItself(ctx context.Context, pool *pgxpool.Pool) error {
	rows, _ := pool.Query(ctx, "q")
	for rows.Next() {
		if err := rows.Scan(); err != nil {
			return err
		}
	}
	rows, _ = pool.Query(ctx, "q")
	_, _ = pgx.CollectRows(rows, pgx.RowTo[int])
	conn, _ := pool.Acquire(ctx)
	_ = conn.Hijack()
	tx, _ := pool.Begin(ctx)
	defer tx.Rollback(ctx)
	savepoint, _ := tx.Begin(ctx)
	batch := savepoint.SendBatch(ctx, &pgx.Batch{})
	_, _ = batch.Query()
	return batch.Close()
}

func sqlxEndsThroughEmbedding(db *sqlx.DB) error {
	rows, _ := db.Queryx("q")
	defer rows.Close()
	stmt, _ := db.Preparex("q")
	defer stmt.Close()
	named, _ := db.PrepareNamed("q")
	defer named.Close()
	_ = db.QueryRowx("q").StructScan(nil)
	tx := db.MustBegin()
	helper.Abort(tx.Tx)
	return db.MustBegin().Commit()
}

func callerRollsBack(tx *sql.Tx) error {
	rows, _ := tx.Query("q")
	for rows.Next() {
		if err := rows.Scan(); err != nil {
			return err
		}
	}
	return nil
}
