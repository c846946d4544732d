// Package dsn hands connection strings to their drivers, and keeps their
// passwords out of errors.
//
// The driver decides what is valid. This package first repairs common mistakes,
// such as an unescaped '@' in a password. It refuses only the few strings in which
// the driver would take the password for a user, database or network, and print it.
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
	// hint is the likely fix if the driver rejects text. suspect is the part of text
	// that could be a misplaced password, and so must not show in an error.
	hint, suspect string
	malformed     bool
}

// Text returns the string for the driver. It holds the password.
func (d DSN) Text() string { return d.text }

// String hides the string, should a DSN be printed.
func (DSN) String() string { return mask }

// Err returns the syntax error in the string, if any. It is for drivers that
// would not report one until they dial.
func (d DSN) Err() error {
	if d.malformed {
		return problem("%s", d.hint)
	}
	return nil
}

// tidy removes the byte order mark or quotes that a file or a shell leaves around
// a string. It keeps a trailing space, which may be an escaped part of a value.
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
