// Package dsn hands connection strings to their drivers, and keeps their
// passwords out of errors.
//
// The driver judges the string. This package repairs the slips that the driver
// would reject or misread, and refuses only the few that it would misread and
// then print the password of, as a user, a database or a network.
package dsn

import (
	"fmt"
	"strings"
	"unicode"
)

// maxLength leaves room for inline certificates.
const maxLength = 64 << 10

// ErrTooLong is the cause of the error for a string over the size limit.
var ErrTooLong = fmt.Errorf("want at most %d", maxLength)

const mask = "xxxxx"

// DSN is a connection string in the form that its driver takes.
type DSN struct {
	text string
	// hint is the likely fix if the driver rejects text. The driver may then quote
	// parts of suspect, which could be a password.
	hint, suspect string
	malformed     bool
}

// Text returns the string for the driver. It holds the password.
func (d DSN) Text() string { return d.text }

// String hides the string, should a DSN be printed.
func (DSN) String() string { return mask }

// Err reports a fault of syntax ahead of a driver that reads its string only
// when it dials.
func (d DSN) Err() error {
	if d.malformed {
		return problem("%s", d.hint)
	}
	return nil
}

// tidy removes what a file or a shell leaves around a value. It keeps the space
// at the end, which may be an escaped part of the value.
func tidy(s string) (string, error) {
	if len(s) > maxLength {
		return "", problem("it is %d bytes long; %w", len(s), ErrTooLong)
	}
	s = strings.TrimPrefix(s, "\ufeff")
	if bare := strings.TrimSpace(s); len(bare) >= 2 && bare[0] == bare[len(bare)-1] && (bare[0] == '"' || bare[0] == '\'') {
		return strings.TrimSpace(bare[1 : len(bare)-1]), nil
	}
	return s, nil
}

func trim(s string) string {
	return strings.TrimRight(strings.TrimLeftFunc(s, unicode.IsSpace), " \t\r\n\v\f")
}

func isSecret(key string) bool {
	key = strings.ToLower(key)
	return key == "password" || key == "sslpassword" || key == "passwd" || key == "pwd"
}
