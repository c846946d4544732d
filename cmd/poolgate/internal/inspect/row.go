package inspect

import (
	"strconv"
	"strings"
)

// row is a result row as text, by lower-case column name. A column that is null,
// or that this version of a server lacks, reads as zero.
type row map[string]string

func (r row) float(column string) float64 {
	f, _ := strconv.ParseFloat(r[column], 64)
	return f
}

func (r row) int(column string) int { return int(r.float(column)) }

func (r row) seconds(column string) Seconds { return Seconds(max(0, r.float(column))) }

func (r row) bool(column string) bool { return r[column] == "t" || r[column] == "1" }

func (r row) id(column string) uint64 { return parseID(r[column]) }

func parseID(text string) uint64 {
	id, _ := strconv.ParseUint(text, 10, 64)
	return id
}

// ids reads a list with commas.
func (r row) ids(column string) (ids []uint64) {
	for text := range strings.SplitSeq(r[column], ",") {
		if text != "" {
			ids = append(ids, parseID(text))
		}
	}
	return ids
}

// pivot turns rows of names and values into one row.
func pivot(rows []row, name, value string) row {
	one := row{}
	for _, r := range rows {
		one[strings.ToLower(r[name])] = r[value]
	}
	return one
}

func first(rows []row) row {
	if len(rows) == 0 {
		return nil
	}
	return rows[0]
}
