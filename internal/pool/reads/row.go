package reads

import (
	"cmp"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// Row is the pgx.Row of some rows.
type Row struct{ Rows pgx.Rows }

// Scan reads the first row, and closes the rows.
func (r Row) Scan(dest ...any) error {
	rows := r.Rows
	defer rows.Close() // a scanner may panic
	if err := rows.Err(); err != nil {
		return err
	}
	for _, d := range dest {
		if _, ok := d.(*pgtype.DriverBytes); ok { // they would be gone on return
			return errors.New("cannot scan into *pgtype.DriverBytes from QueryRow")
		}
	}
	if !rows.Next() {
		return cmp.Or(rows.Err(), pgx.ErrNoRows)
	}
	_ = rows.Scan(dest...) // Err has it
	rows.Close()
	return rows.Err()
}

// rowScanner returns a destination that scans the whole row by itself.
func rowScanner(dest []any) (scanner pgx.RowScanner, ok bool) {
	if len(dest) == 1 {
		scanner, ok = dest[0].(pgx.RowScanner)
	}
	return scanner, ok
}
