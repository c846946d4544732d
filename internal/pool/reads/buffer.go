package reads

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// valueOverhead is what a slice takes, beside its bytes.
const valueOverhead = 24

func sizeOf(row [][]byte) int {
	size := valueOverhead
	for _, value := range row {
		size += valueOverhead + len(value)
	}
	return size
}

// buffer is the pgx.Rows of a read that was in a group. It needs no connection,
// so its caller may read as slowly as it likes.
type buffer struct {
	fields []pgconn.FieldDescription
	values [][]byte // of the rows to come, one after another
	count  int      // of those rows
	row    [][]byte
	tag    pgconn.CommandTag
	err    error
	closed bool

	types   *types
	typeMap *pgtype.Map // borrowed from types until Close
}

func failedRows(err error) *buffer { return &buffer{err: err, closed: true} }

// fill copies the rows of a result, and stops if they are too large.
func fill(reader *pgconn.ResultReader, types *types) (b *buffer, fits bool) {
	b = &buffer{fields: slices.Clone(reader.FieldDescriptions()), types: types}
	for size := 0; reader.NextRow(); b.count++ {
		row := reader.Values()
		if size += sizeOf(row); size > largeAfter || len(row) != len(b.fields) {
			return b, false
		}
		b.values = slices.Grow(b.values, len(row))
		for _, value := range row {
			b.values = append(b.values, bytes.Clone(value)) // which keeps NULL apart from empty
		}
	}
	return b, true
}

func (b *buffer) Close() {
	if b.typeMap != nil {
		b.types.put(b.typeMap)
	}
	b.closed, b.typeMap, b.values, b.row = true, nil, nil, nil
}

func (b *buffer) Err() error                                   { return b.err }
func (b *buffer) CommandTag() pgconn.CommandTag                { return b.tag }
func (b *buffer) FieldDescriptions() []pgconn.FieldDescription { return b.fields }
func (b *buffer) RawValues() [][]byte                          { return b.row }
func (b *buffer) Conn() *pgx.Conn                              { return nil }

func (b *buffer) TypeMap() *pgtype.Map {
	if b.typeMap == nil && b.types != nil {
		b.typeMap = b.types.get()
	}
	return b.typeMap
}

func (b *buffer) Next() bool {
	if b.closed || b.count == 0 {
		b.Close()
		return false
	}
	n := len(b.fields)
	b.row, b.values, b.count = b.values[:n:n], b.values[n:], b.count-1
	return true
}

var errClosed = errors.New("rows is closed")

func (b *buffer) Scan(dest ...any) error {
	if b.closed {
		return cmp.Or(b.err, errClosed)
	}
	if scanner, ok := rowScanner(dest); ok {
		return b.fail(scanner.ScanRow(b))
	}
	return b.fail(pgx.ScanRow(b.TypeMap(), b.fields, b.row, dest...))
}

func (b *buffer) Values() ([]any, error) {
	if b.closed {
		return nil, errClosed
	}
	if len(b.row) != len(b.fields) {
		return nil, b.fail(fmt.Errorf("number of field descriptions must equal number of values, got %d and %d", len(b.fields), len(b.row)))
	}
	values := make([]any, len(b.row))
	for i, raw := range b.row {
		var err error
		switch t, known := b.TypeMap().TypeForOID(b.fields[i].DataTypeOID); {
		case raw == nil:
		case known:
			values[i], err = t.Codec.DecodeValue(b.typeMap, t.OID, b.fields[i].Format, raw)
		case b.fields[i].Format == pgx.TextFormatCode:
			values[i] = string(raw)
		default:
			values[i] = raw
		}
		if err != nil {
			return nil, b.fail(err)
		}
	}
	return values, nil
}

func (b *buffer) fail(err error) error {
	if err != nil {
		b.err = cmp.Or(b.err, err)
		b.Close()
	}
	return err
}
