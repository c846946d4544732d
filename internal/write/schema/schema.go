// Package schema names and migrates the tables of packages idempotent and outbox.
//
// A table records its version in its comment, which each migration sets last.
// The version is therefore right whichever tool ran the files.
package schema

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/write/txn"
)

// Table is one of our tables under the name that the user chose.
type Table struct {
	// Package is the name of the owning package, for messages.
	Package string
	// Default is the name in the migration files.
	Default string
	// Files holds a folder for each flavor, with one file for each version.
	Files fs.FS

	name string
}

// Short enough that the names derived from it fit both servers' limits.
var (
	validName      = regexp.MustCompile(`^[a-z_][a-z0-9_]{0,47}$`)
	versionComment = regexp.MustCompile(`poolgate schema (\d+)`)
)

// Named returns t under name, or under its default if that is empty.
func (t Table) Named(name string) (Table, error) {
	t.name = cmp.Or(name, t.Default)
	if !validName.MatchString(t.name) {
		return t, fmt.Errorf("%s: Config.Table is %q; want up to 48 of a-z, 0-9 and _, with no digit first", t.Package, name)
	}
	return t, nil
}

// SQL expands a statement for [dialect.Flavor.SQL] that uses the default name.
func (t Table) SQL(f *dialect.Flavor, template string) string { return f.SQL(t.rename(template)) }

func (t Table) rename(text string) string { return strings.ReplaceAll(text, t.Default, t.name) }

// Explain adds the remedy to the error of one of our statements, if it is that
// the table is missing.
func (t Table) Explain(err error) error {
	if err != nil && dialect.TableMissing(err) {
		return fmt.Errorf("%s: table %s is not set up; call Migrate, or apply %s.Migrations: %w", t.Package, t.name, t.Package, err)
	}
	return err
}

// Migrate brings the table to the latest version. It runs no DDL on a table of
// that version or a later one.
func Migrate[T any](ctx context.Context, db *txn.DB[T], t Table) error {
	if txn.InTx(ctx) {
		return fmt.Errorf("%s: Migrate was called inside a transaction", t.Package)
	}
	driver := db.Driver()
	f, err := driver.Flavor(ctx, driver)
	switch {
	case err != nil:
	case f.LockMigrations == "":
		err = t.applyUnlocked(ctx, f, driver)
	default:
		err = db.Background().Tx(ctx, func(ctx context.Context, tx txn.Open[T]) error {
			if _, err := tx.Querier().Exec(ctx, f.LockMigrations); err != nil {
				return err
			}
			return t.apply(ctx, f, tx.Querier())
		})
	}
	if err != nil {
		return fmt.Errorf("%s: migrating %s: %w", t.Package, t.name, err)
	}
	return nil
}

// applyUnlocked is for a server on which each statement is atomic, and safe to
// repeat. On MySQL, sessions that create one table at once can deadlock. One of
// them wins each time, so the others soon find the work done.
func (t Table) applyUnlocked(ctx context.Context, f *dialect.Flavor, q txn.Querier) error {
	const attempts = 10
	for n := 1; ; n++ {
		err := t.apply(ctx, f, q)
		if dialect.FailureOf(err) != dialect.FailureConflict || n == attempts ||
			txn.Sleep(ctx, txn.Backoff(n, 10*time.Millisecond, time.Second)) != nil {
			return err
		}
	}
}

func (t Table) apply(ctx context.Context, f *dialect.Flavor, q txn.Querier) error {
	var comment string
	if err := q.Query(ctx, txn.ScanInto(&comment), f.TableComment, t.name); err != nil {
		return err
	}
	version := 0
	if match := versionComment.FindStringSubmatch(comment); match != nil {
		version, _ = strconv.Atoi(match[1]) // out of range gives the largest int
	}
	files, err := fs.Glob(t.Files, f.Name+"/*.up.sql")
	if err != nil {
		return err
	}
	for _, file := range files[min(version, len(files)):] {
		text, err := fs.ReadFile(t.Files, file)
		if err != nil {
			return err
		}
		for statement := range strings.SplitSeq(t.rename(string(text)), ";") {
			if strings.TrimSpace(statement) == "" {
				continue
			}
			if _, err := q.Exec(ctx, statement); err != nil {
				return err
			}
		}
	}
	return nil
}

// MaxText is the longest key, scope, topic or id, in bytes.
const MaxText = 255

// CheckText says why both servers could not store s exactly. The message leaves
// s out, as it is a query argument.
func CheckText(field, s string) error {
	switch {
	case len(s) > MaxText:
		return fmt.Errorf("%s is %d bytes long; want at most %d", field, len(s), MaxText)
	case !utf8.ValidString(s) || strings.ContainsRune(s, 0):
		return fmt.Errorf("%s is not text; want UTF-8 without NUL", field)
	}
	return nil
}

// MaxValue is the largest payload or result, in bytes. Escaped, it still fits
// MariaDB's default packet.
const MaxValue = 4 << 20

// ForEachFlavor builds a package's statements for every server.
func ForEachFlavor[S any](t Table, build func(Table, *dialect.Flavor) *S) map[*dialect.Flavor]*S {
	return map[*dialect.Flavor]*S{
		dialect.PostgresSQL: build(t, dialect.PostgresSQL),
		dialect.MySQLSQL:    build(t, dialect.MySQLSQL),
	}
}
