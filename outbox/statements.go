package outbox

import (
	"context"
	"slices"
	"strconv"

	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/write/schema"
	"github.com/poolgate/poolgate/internal/write/txn"
)

// statements is all of the package's SQL.
//
// The first row of a key is its head. Only a head is ever claimed, and whoever
// has claimed it may deliver the rows behind it too. Order rests on that alone.
// due_at only says when a row is worth a look: a claim, a backoff and a wait
// behind a head all push it into the future, so one index finds the work.
type statements struct {
	lock, insert, lockAndInsert string

	due, dueSince, lines, claim, park, read, readRun       string
	claims, next, remove, fail, markDead, release, promote string

	deadLetters, lockDead, requeue, stats string
}

func newStatements(t schema.Table, f *dialect.Flavor, skipDead bool) *statements {
	const (
		lock    = "INSERT INTO poolgate_outbox_slots (slot) VALUES (?) {relock slot}"
		insert  = "INSERT INTO poolgate_outbox (id, topic, msg_key, headers, payload, created_at, due_at) "
		values  = "?, ?, ?, ?, ?, {now}, {now}"
		bySeq   = "poolgate_outbox {index PRIMARY}"
		byKey   = "poolgate_outbox p {index poolgate_outbox_key}"
		byDue   = "poolgate_outbox {index poolgate_outbox_due}"
		listed  = " FROM poolgate_outbox o {index PRIMARY} WHERE o.seq {ids}"
		columns = "seq, id, topic, COALESCE(msg_key, ''), {micros created_at}, attempts, COALESCE(last_error, '')"
	)
	inLine := ""
	if skipDead {
		inLine = " AND p.due_at IS NOT NULL"
	}
	ofKey := func(condition, offset string) string {
		return "COALESCE((SELECT p.seq FROM " + byKey + " WHERE p.msg_key {same o.msg_key}" + condition + inLine +
			" ORDER BY p.msg_key, p.seq LIMIT 1 OFFSET " + offset + "), 0)"
	}
	due := func(condition string) string {
		return "SELECT seq, COALESCE(msg_key, ''), {micros created_at}, {micros due_at}, {nowMicros} FROM " + byDue +
			" WHERE " + condition + "due_at <= {now} AND format = 1 ORDER BY due_at, seq LIMIT ? FOR UPDATE SKIP LOCKED"
	}
	runOrder := "p.msg_key, p.seq"
	if f == dialect.MySQLSQL {
		runOrder = "p.seq" // with a constant column first, MariaDB sorts all the rows of the key
	}
	fitsRun := "format = 1 AND attempts = 0 AND due_at IS NOT NULL AND octet_length(payload) + COALESCE(octet_length(headers), 0) <= " + strconv.Itoa(maxRunPayload)

	return &statements{
		lock:   t.SQL(f, lock),
		insert: t.SQL(f, insert+"VALUES ("+values+")"),
		// Counting the lock's rows makes it finish before seq is drawn.
		lockAndInsert: t.SQL(f, "WITH locked AS ("+lock+" RETURNING 1) "+insert+"SELECT "+values+" FROM (SELECT count(*) FROM locked) AS waited"),

		due:      t.SQL(f, due("")),
		dueSince: t.SQL(f, due("due_at >= {after} AND ")),
		lines:    t.SQL(f, "SELECT o.seq, "+ofKey("", "0")+", "+ofKey("", "1")+" > 0"+listed),
		claim:    t.SQL(f, "UPDATE "+bySeq+" SET claim = ?, attempts = attempts + 1, due_at = {after} WHERE seq {ids}"),
		park:     t.SQL(f, "UPDATE "+bySeq+" SET claim = NULL, due_at = {after} WHERE seq {ids}"),
		read:     t.SQL(f, "SELECT "+columns+", headers, payload FROM "+bySeq+" WHERE seq {ids} ORDER BY seq"),
		// A row that does not fit a run comes without its payload, and ends the run.
		readRun: t.SQL(f, "SELECT "+columns+", CASE WHEN "+fitsRun+" THEN headers END, CASE WHEN "+fitsRun+" THEN payload END, "+fitsRun+
			" FROM "+byKey+" WHERE p.msg_key {same ?} AND p.seq > ?"+inLine+" ORDER BY "+runOrder+" LIMIT "+strconv.Itoa(maxRun-1)),

		claims:   t.SQL(f, "SELECT seq, claim FROM "+bySeq+" WHERE claim IS NOT NULL AND seq {ids} ORDER BY seq FOR UPDATE"),
		next:     t.SQL(f, "SELECT "+ofKey(" AND p.seq > o.seq", "0")+listed),
		remove:   t.SQL(f, "{deleteByPrimary poolgate_outbox} WHERE seq {ids}"),
		fail:     t.SQL(f, "UPDATE poolgate_outbox SET claim = NULL, attempts = ?, last_error = ?, due_at = {after} WHERE seq = ?"),
		markDead: t.SQL(f, "UPDATE poolgate_outbox SET claim = NULL, attempts = ?, last_error = ?, due_at = NULL WHERE seq = ?"),
		release:  t.SQL(f, "UPDATE "+bySeq+" SET claim = NULL, attempts = attempts - 1, due_at = {now} WHERE seq {ids}"),
		// It matches a row whatever its due_at, so that it waits for a relay that
		// is just parking the row, and then undoes that.
		promote: t.SQL(f, "UPDATE "+bySeq+" SET due_at = LEAST(due_at, {now}) WHERE claim IS NULL AND due_at IS NOT NULL AND seq {ids}"),

		deadLetters: t.SQL(f, "SELECT "+columns+", headers, payload FROM poolgate_outbox WHERE due_at IS NULL AND seq > ? ORDER BY seq LIMIT ?"),
		lockDead:    t.SQL(f, "SELECT seq FROM "+bySeq+" WHERE due_at IS NULL AND seq {ids} ORDER BY seq FOR UPDATE"),
		requeue:     t.SQL(f, "UPDATE "+bySeq+" SET attempts = 0, due_at = {now} WHERE seq {ids}"),
		stats: t.SQL(f, "SELECT count(due_at), count(*) - count(due_at), COALESCE({nowMicros} - "+
			"{micros min(CASE WHEN due_at IS NOT NULL THEN created_at END)}, 0) FROM poolgate_outbox"),
	}
}

// store runs the statements on one transaction or pool.
type store struct {
	txn.Querier
	flavor *dialect.Flavor
	sql    *statements
}

// forceIndexes keeps a backlog cheap. A queue's statistics are mostly taken when
// it is empty, and a plan made from them reads every row for each message.
func (s store) forceIndexes(ctx context.Context) error {
	if s.flavor.ForceIndexes == "" {
		return nil
	}
	_, err := s.Exec(ctx, s.flavor.ForceIndexes)
	return err
}

// exec runs a statement whose arguments are integers.
func (s store) exec(ctx context.Context, statement string, seqs []int64, numbers ...int64) error {
	query, args := s.flavor.Numeric(statement, seqs, numbers...)
	_, err := s.Exec(ctx, query, args...)
	return err
}

// update is exec for a list of rows that may be empty.
func (s store) update(ctx context.Context, statement string, seqs []int64, numbers ...int64) error {
	if len(seqs) == 0 {
		return nil
	}
	return s.exec(ctx, statement, seqs, numbers...)
}

// query runs a query whose arguments are integers.
func (s store) query(ctx context.Context, each func(txn.Row) error, statement string, seqs []int64, numbers ...int64) error {
	query, args := s.flavor.Numeric(statement, seqs, numbers...)
	return s.Query(ctx, each, query, args...)
}

// list runs a query for one column of integers, on rows that may be none.
func (s store) list(ctx context.Context, statement string, seqs []int64) (found []int64, err error) {
	if len(seqs) == 0 {
		return nil, nil
	}
	err = s.query(ctx, func(r txn.Row) error {
		found = append(found, 0)
		return r.Scan(&found[len(found)-1])
	}, statement, seqs)
	return found, err
}

// advance deletes rows, and makes due the row behind each of lasts.
func (s store) advance(ctx context.Context, remove, lasts []int64) error {
	heads, err := s.list(ctx, s.sql.next, lasts)
	if err != nil {
		return err
	}
	if err := s.update(ctx, s.sql.remove, remove); err != nil {
		return err
	}
	return s.update(ctx, s.sql.promote, slices.DeleteFunc(heads, func(seq int64) bool { return seq == 0 }))
}
