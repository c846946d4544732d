package dsn

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"reflect"
	"regexp"
	"slices"
	"strings"
)

// Parse hands d to parse, the driver's parser. Its error is safe to print.
func Parse[Config any](d DSN, parse func(string) (Config, error)) (Config, error) {
	config, err := parse(d.text)
	if err != nil {
		err = d.Rejected(err)
	}
	return config, err
}

// Rejected makes the driver's rejection of d safe to print. The result wraps
// err, unless that could show a part of the password.
func (d DSN) Rejected(err error) error {
	switch err = Unquote(err); {
	case d.hint == "":
		return problem("%w", err)
	case mayShow(err.Error(), d.suspect):
		return problem("%s", d.hint)
	}
	return problem("%w; %s", err, d.hint)
}

// DialFailed is [DSN.Rejected] for a driver that parses when it dials. It
// returns the errors of the network and the server as they are.
func (d DSN) DialFailed(err error) error {
	var network *net.OpError
	var server interface{ SQLState() string }
	if d.hint == "" || errors.As(err, &network) || errors.As(err, &server) || strings.HasPrefix(err.Error(), "failed to connect") {
		return Unquote(err)
	}
	return d.Rejected(err)
}

var words = regexp.MustCompile(`[\pL\pN]+`)

// mayShow reports whether a driver's message could hold a part of suspect. Drivers
// repeat input as whole words or else in quotes, so it looks for either.
func mayShow(message, suspect string) bool {
	if suspect == "" {
		return false
	}
	said := words.FindAllString(message, -1)
	return strings.ContainsAny(message, `"'`) ||
		slices.ContainsFunc(words.FindAllString(suspect, -1), func(word string) bool { return slices.Contains(said, word) })
}

// Unquote erases the connection string from an error of pgx's parser, which
// masks passwords only as well as it can, or of lib/pq's, which does not. The
// driver's error stays in the chain. Other errors are returned as they are.
func Unquote(err error) error {
	if inURL, ok := err.(*url.Error); ok && inURL.Op == "parse" { //nolint:errorlint // a wrapped one is not the parser's
		return &url.Error{Op: inURL.Op, URL: mask, Err: inURL.Err}
	}
	// pgconn.ParseConfigError, which sqlgate must not import.
	if v := reflect.Indirect(reflect.ValueOf(err)); v.Kind() == reflect.Struct && v.Type().Name() == "ParseConfigError" {
		erased := reflect.New(v.Type())
		erased.Elem().Set(v)
		if field := erased.Elem().FieldByName("ConnString"); field.Kind() == reflect.String {
			field.SetString(mask)
			if safe, ok := reflect.TypeAssert[error](erased); ok {
				return safe
			}
		}
	}
	message := err.Error()
	if i := strings.LastIndex(message, "`: "); i >= 0 && strings.HasPrefix(message, "cannot parse `") {
		return errors.New(message[i+len("`: "):])
	}
	return err
}

func problem(format string, args ...any) error {
	return fmt.Errorf("poolgate: DSN: "+format, args...)
}
