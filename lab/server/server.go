// Package server runs throwaway PostgreSQL, PgBouncer, MariaDB and MySQL
// servers for tests and for the drill.
//
// Each server listens on 127.0.0.1 only, has a random password and keeps its
// files in a temporary directory. Close removes both. If this process dies
// first, the server dies with it, and on Unix its files are removed as well.
// A running server costs this process no goroutine.
package server

import (
	"fmt"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/go-sql-driver/mysql"
)

// User is the superuser of every server.
const User = "poolgate"

const host = "127.0.0.1"

// NotInstalledError reports that a server's programs are not on this machine.
type NotInstalledError struct {
	Program string // the program that was looked for
	Package string // the Debian package that has it
}

func (e *NotInstalledError) Error() string {
	return fmt.Sprintf("%s is not installed (on Debian or Ubuntu: apt-get install %s)", e.Program, e.Package)
}

// Protocol is a wire protocol. Its value is also the name of the usual
// database/sql driver for it.
type Protocol string

// The protocols that the servers speak.
const (
	PostgresProtocol Protocol = "pgx"
	MySQLProtocol    Protocol = "mysql"
)

// Endpoint says how to reach one database. To go through a proxy, or as
// another user, change a copy.
type Endpoint struct {
	Protocol Protocol
	Addr     string // host:port
	User     string
	Password string
	Database string
}

// Driver returns the database/sql driver name that goes with DSN.
func (e Endpoint) Driver() string { return string(e.Protocol) }

// DSN returns the connection string: a URL for pgx and lib/pq, or the form of
// go-sql-driver/mysql. Both already have a query, so "&key=value" can follow.
func (e Endpoint) DSN() string {
	if e.Protocol == MySQLProtocol {
		cfg := mysql.NewConfig()
		cfg.Net, cfg.Addr, cfg.DBName = "tcp", e.Addr, e.Database
		cfg.User, cfg.Passwd = e.User, e.Password
		cfg.ParseTime = true
		return cfg.FormatDSN()
	}
	u := url.URL{
		Scheme:   "postgres",
		User:     url.UserPassword(e.User, e.Password),
		Host:     e.Addr,
		Path:     "/" + e.Database,
		RawQuery: "sslmode=disable",
	}
	return u.String()
}

// find returns the path of program, looking on PATH and then in the folders
// that match patterns, highest version first.
func find(program, debianPackage string, patterns ...string) (string, error) {
	candidates := []string{program}
	for _, pattern := range patterns {
		dirs, _ := filepath.Glob(pattern) // fails only on a malformed pattern
		// A longer name has a longer version number: 16 comes before 9.
		slices.Reverse(dirs)
		slices.SortStableFunc(dirs, func(a, b string) int { return len(b) - len(a) })
		for _, dir := range dirs {
			candidates = append(candidates, filepath.Join(dir, program))
		}
	}
	for _, c := range candidates {
		if path, err := exec.LookPath(c); err == nil {
			return path, nil
		}
	}
	return "", &NotInstalledError{Program: program, Package: debianPackage}
}
