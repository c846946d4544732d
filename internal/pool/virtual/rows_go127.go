//go:build go1.27

package virtual

import "database/sql/driver"

// scanningRows is for a driver that scans columns itself. database/sql would
// take that path for every driver if rows had these methods.
type scanningRows struct {
	*rows
	scanner driver.RowsColumnScanner
}

func withScanner(rs *rows) driver.Rows {
	if scanner, ok := rs.real.(driver.RowsColumnScanner); ok {
		return &scanningRows{rs, scanner}
	}
	return rs
}

func (rs *scanningRows) NextRow() error { return rs.read(rs.scanner.NextRow) }

func (rs *scanningRows) ScanColumn(ctx driver.ScanContext, i int, dest any) error {
	rs.conn.mu.Lock()
	defer rs.conn.mu.Unlock()
	if rs.real == nil {
		return rs.err
	}
	return rs.scanner.ScanColumn(ctx, i, dest)
}
