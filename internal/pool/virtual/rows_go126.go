//go:build !go1.27

package virtual

import "database/sql/driver"

func withScanner(rs *rows) driver.Rows { return rs }
