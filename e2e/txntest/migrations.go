package txntest

import (
	"context"
	"io/fs"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/retry"
)

// CheckMigrations tests the ways to set up a package's table. open returns the
// package's Migrate and some use of the table, under a name or the default.
func CheckMigrations[T any](t *testing.T, e *Env[T], files fs.FS, table string, open func(db *retry.DB[T], name string) (migrate, use func(context.Context) error)) {
	ctx := t.Context()
	migrate, use := open(e.DB, strings.Repeat("n", 48))
	expect.Says(t, use(ctx), "call Migrate")
	var wg sync.WaitGroup
	for range 6 {
		wg.Go(func() { expect.OK(t, migrate(ctx)) })
	}
	wg.Wait()
	expect.Must(t, use(ctx))

	// Another tool sends each file as it is.
	names, err := fs.Glob(files, e.Flavor.Name+"/*.sql")
	expect.Must(t, err)
	tool := e.On(t, e.Server.DSN()+e.Pick("", "&multiStatements=true"), 1)
	for _, name := range names {
		text, err := fs.ReadFile(files, name)
		expect.Must(t, err)
		expect.Must(t, tool.ExecOnPool(ctx, string(text)))
	}
	_, use = open(e.DB, "")
	expect.Must(t, use(ctx))

	// On a table that is current, or from a later release, Migrate runs no DDL.
	// A session that may not write would reject it.
	setting := e.Pick("&default_transaction_read_only=on", "&transaction_read_only=1")
	if e.Server.IsMariaDB() {
		setting = "&tx_read_only=1"
	}
	readOnly := e.On(t, e.Server.DSN()+setting, 1)
	migrate, _ = open(readOnly.DB, "")
	expect.Must(t, migrate(ctx))
	e.Server.Exec(t, e.Pick("COMMENT ON TABLE "+table+" IS ", "ALTER TABLE "+table+" COMMENT ")+"'poolgate schema 99'")
	expect.Must(t, migrate(ctx))
	expect.Must(t, use(ctx))
}

// Restore loads a database from the package's testdata, in this server's flavor.
func (e *Env[T]) Restore(t *testing.T, name string) {
	t.Helper()
	text, err := os.ReadFile("testdata/" + name + "." + e.Flavor.Name + ".sql")
	expect.Must(t, err)
	expect.Must(t, e.On(t, e.Server.DSN()+e.Pick("", "&multiStatements=true"), 1).ExecOnPool(t.Context(), string(text)))
}
