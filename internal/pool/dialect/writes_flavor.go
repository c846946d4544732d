package dialect

import (
	"context"
	"fmt"
	"strconv"
	"strings"
)

// Flavor holds what differs in the SQL of the retry, idempotent, outbox and
// fallback packages. They write each statement once, with ? for arguments and
// these words for the rest:
//
//	{now}            the server's clock, in UTC
//	{after}          {now} plus an argument in microseconds
//	{micros x}       the time x in microseconds since 1970
//	{nowMicros}      {micros} of {now}
//	{deleteByPrimary table}  starts a DELETE that goes by the primary key
//	{index name}     after a table: use this index
//	{same x}         after a column: it equals x, and the index on it serves
//	{relock column}  after an INSERT: on a duplicate key, lock that row instead;
//	                 the table needs an integer column named touches
//	{ids}            after a column: it is in a list; see [Flavor.Numeric]
type Flavor struct {
	// Name is "postgres" or "mysql".
	Name string
	// LeavesTxOnDeadlock is true if a deadlock ends the transaction on the
	// server, so that later statements commit one by one.
	LeavesTxOnDeadlock bool
	// WritableCTE is true if a WITH clause may hold an INSERT.
	WritableCTE bool
	// ForceIndexes does for the rest of a transaction what {index} does for one
	// table. It is empty if {index} is enough.
	ForceIndexes string
	// DeleteSome is a format that takes a table, a condition with its ORDER BY,
	// and the most rows to delete.
	DeleteSome string
	// TableComment takes a table's name, and returns at most one row with its
	// comment.
	TableComment string
	// LockMigrations makes other migrations wait until the transaction ends.
	// It is empty if DDL cannot run in a transaction.
	LockMigrations string

	words     map[string]string
	numbered  bool
	positions func(ctx context.Context, query QueryRow, replica bool) (Position, error)
}

// QueryRow runs a query without arguments and scans its one row.
type QueryRow func(ctx context.Context, query string, dest ...any) error

// DetectFlavor asks the server what it is, which works whatever wraps the driver.
func DetectFlavor(ctx context.Context, query QueryRow) (*Flavor, error) {
	var version string
	if err := query(ctx, "SELECT version()", &version); err != nil {
		return nil, err
	}
	switch {
	case strings.HasPrefix(version, "PostgreSQL"):
		return PostgresSQL, nil
	case version != "" && '0' <= version[0] && version[0] <= '9':
		return MySQLSQL, nil
	}
	return nil, fmt.Errorf("poolgate: the server is %q: want PostgreSQL, MySQL or MariaDB", version)
}

// SQL returns a statement in the server's own words.
func (f *Flavor) SQL(template string) string {
	var b strings.Builder
	for {
		before, rest, found := strings.Cut(template, "{")
		b.WriteString(before)
		if !found {
			break
		}
		var word string
		word, template, _ = strings.Cut(rest, "}")
		name, arg, _ := strings.Cut(word, " ")
		text, known := f.words[name]
		if !known {
			panic("dialect: unknown word {" + word + "}")
		}
		b.WriteString(strings.ReplaceAll(text, "%", arg))
	}
	if !f.numbered {
		return b.String()
	}
	parts := strings.Split(b.String(), "?")
	for i := 1; i < len(parts); i++ {
		parts[i] = "$" + strconv.Itoa(i) + parts[i]
	}
	return strings.Join(parts, "")
}

// Numeric binds a statement from [Flavor.SQL] whose arguments are all integers,
// the last of them an {ids} list if ids is not empty. MySQL has no arrays, so
// there the numbers go into the text, which also saves preparing it.
func (f *Flavor) Numeric(query string, ids []int64, numbers ...int64) (string, []any) {
	var list []byte
	for i, id := range ids {
		if i > 0 {
			list = append(list, ',')
		}
		list = strconv.AppendInt(list, id, 10)
	}
	if !f.numbered {
		for _, n := range numbers {
			query = strings.Replace(query, "?", strconv.FormatInt(n, 10), 1)
		}
		return strings.Replace(query, "?", string(list), 1), nil
	}
	args := make([]any, 0, len(numbers)+1)
	for _, n := range numbers {
		args = append(args, n)
	}
	if len(ids) > 0 {
		args = append(args, "{"+string(list)+"}")
	}
	return query, args
}
