// Package dsn reads connection strings as people type them, and keeps their
// passwords out of errors.
//
// Drivers quote what they cannot parse, and a password with a delimiter in it
// ends up quoted as a host or a key. So this package finds the password first.
// Where it cannot be sure of it, the error names the fix and quotes nothing.
package dsn

import (
	"errors"
	"fmt"
	"strings"
)

// maxLength leaves room for inline certificates.
const maxLength = 64 << 10

const mask = "xxxxx"

// DSN is a connection string in the form that its driver takes.
type DSN struct {
	text, redacted string
	params         map[string]string // all but the secret ones
}

// Text returns the string for the driver. It holds the password.
func (d DSN) Text() string { return d.text }

// String returns it with every secret masked.
func (d DSN) String() string { return d.redacted }

// Param returns a parameter of a PostgreSQL string, unless it is a secret.
func (d DSN) Param(key string) (string, bool) {
	value, ok := d.params[key]
	return value, ok
}

// Parse hands d to parse, the driver's parser. Its error is safe to print: it is
// what parse says of the masked string.
func Parse[Config any](d DSN, parse func(string) (Config, error)) (Config, error) {
	config, err := parse(d.text)
	if err == nil {
		return config, nil
	}
	if _, err := parse(d.redacted); err != nil {
		return config, problem("%w", Unquote(err))
	}
	return config, problem("password: the driver rejects it; check its quoting and %%-escapes, and sslpassword if there is one")
}

// Unquote drops the connection string from an error of pgx's parser, which
// masks passwords only as well as it can. It returns other errors as they are.
func Unquote(err error) error {
	message := err.Error()
	if i := strings.LastIndex(message, "`: "); i >= 0 && strings.HasPrefix(message, "cannot parse `") {
		return errors.New(message[i+len("`: "):])
	}
	return err
}

func problem(format string, args ...any) error {
	return fmt.Errorf("poolgate: DSN: "+format, args...)
}

// tidy removes what a file or a shell leaves around a value.
func tidy(s string) (string, error) {
	if len(s) > maxLength {
		return "", problem("it is %d bytes long; want at most %d", len(s), maxLength)
	}
	if strings.ContainsRune(s, 0) {
		return "", problem("it holds a NUL byte; save it as UTF-8")
	}
	s = strings.TrimSpace(strings.TrimPrefix(s, "\ufeff"))
	if n := len(s); n >= 2 && s[0] == s[n-1] && (s[0] == '"' || s[0] == '\'') {
		s = strings.TrimSpace(s[1 : n-1])
	}
	return s, nil
}

func isSecret(key string) bool {
	key = strings.ToLower(key)
	return strings.Contains(key, "pass") && key != "passfile" && !strings.HasPrefix(key, "allow") ||
		strings.Contains(key, "secret") || strings.Contains(key, "token") || key == "pwd"
}
