package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/server"
)

// database is a kind of throwaway server. It is a flag's value.
type database string

const (
	postgres database = "postgres"
	mariadb  database = "mariadb"
)

func (d *database) String() string { return string(*d) }
func (d *database) Type() string   { return "name" }

func (d *database) Set(name string) error {
	if *d = database(name); *d != postgres && *d != mariadb {
		return fmt.Errorf("want %s or %s", postgres, mariadb)
	}
	return nil
}

// roomy leaves space for the sessions that a plain pool abandons.
var roomy = server.Settings{"max_connections": "1000"}

// with starts a server, and removes it when use returns.
func (d database) with(ctx context.Context, use func(*load.Database) error) (err error) {
	var db *load.Database
	if d == postgres {
		srv, err := server.StartPostgres(ctx, roomy)
		if err != nil {
			return err
		}
		defer srv.Close()
		if db, err = openPostgres(ctx, srv.DSN()); err != nil {
			return err
		}
	} else {
		srv, err := server.StartMariaDB(ctx, roomy)
		if err != nil {
			return err
		}
		defer srv.Close()
		config, err := mysql.ParseDSN(srv.DSN())
		if err != nil {
			return err
		}
		if db, err = load.OpenMySQL(ctx, config); err != nil {
			return err
		}
	}
	return errors.Join(use(db), db.Close())
}

func openPostgres(ctx context.Context, dsn string) (*load.Database, error) {
	config, err := pgxpool.ParseConfig(dsn)
	if err != nil {
		return nil, err
	}
	return load.OpenPostgres(ctx, config)
}

// setting describes the hardware and the versions of a measurement.
func setting(db *load.Database) string {
	cores := fmt.Sprintf("%d cores", runtime.NumCPU())
	info, _ := os.ReadFile("/proc/cpuinfo") // elsewhere the model goes unnamed
	if model := regexp.MustCompile(`model name\s*: (.+)`).FindSubmatch(info); model != nil {
		cores += " of " + string(model[1])
	}
	return fmt.Sprintf("%s %s on loopback, %s, %s/%s, %s", db.Kind, db.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH, cores)
}
