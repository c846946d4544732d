package activity

import (
	"database/sql"
	"strconv"
	"strings"
	"time"
)

// Row is a result row as text, by lower-case column name. A column that is null,
// or that this version of a server lacks, reads as zero.
type Row map[string]string

// Float reads a number.
func (r Row) Float(column string) float64 {
	f, _ := strconv.ParseFloat(r[column], 64)
	return f
}

// Int reads a number, and drops its fraction.
func (r Row) Int(column string) int { return int(r.Float(column)) }

func (r Row) seconds(column string) time.Duration {
	return time.Duration(max(0, r.Float(column)) * float64(time.Second))
}

// Bool reads a truth value in the spelling of any server or driver.
func (r Row) Bool(column string) bool {
	b, _ := strconv.ParseBool(r[column])
	return b
}

// ID reads the id of a session or a transaction.
func (r Row) ID(column string) uint64 { return ParseID(r[column]) }

// ParseID returns zero for a text that is no id.
func ParseID(text string) uint64 {
	id, _ := strconv.ParseUint(text, 10, 64)
	return id
}

// ids reads a list with commas.
func (r Row) ids(column string) (ids []uint64) {
	for text := range strings.SplitSeq(r[column], ",") {
		if text != "" {
			ids = append(ids, ParseID(text))
		}
	}
	return ids
}

// Pivot turns rows of names and values into one row.
func Pivot(rows []Row, name, value string) Row {
	one := Row{}
	for _, r := range rows {
		one[strings.ToLower(r[name])] = r[value]
	}
	return one
}

// First returns nil if there is no row.
func First(rows []Row) Row {
	if len(rows) == 0 {
		return nil
	}
	return rows[0]
}

// ScanAll reads and closes the result of a query.
func ScanAll(result *sql.Rows, err error) (rows []Row, _ error) {
	if err != nil {
		return nil, err
	}
	defer result.Close()
	columns, err := result.Columns()
	if err != nil {
		return nil, err
	}
	values, targets := make([]sql.NullString, len(columns)), make([]any, len(columns))
	for i := range values {
		columns[i], targets[i] = strings.ToLower(columns[i]), &values[i]
	}
	for result.Next() {
		if err := result.Scan(targets...); err != nil {
			return nil, err
		}
		r := make(Row, len(columns))
		for i, column := range columns {
			r[column] = values[i].String
		}
		rows = append(rows, r)
	}
	return rows, result.Err()
}
