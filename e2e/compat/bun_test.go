package compat

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"testing"

	"github.com/uptrace/bun"
	"github.com/uptrace/bun/dialect/pgdialect"
	"github.com/uptrace/bun/driver/pgdriver"

	"github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

type story struct {
	ID    int64    `bun:",pk,autoincrement"`
	Title string   `bun:",unique"`
	Tags  []string `bun:",array"`
	Views int
}

func TestBun(t *testing.T) {
	// bun's own driver is one of which poolgate knows nothing.
	own := handletest.Kind{Name: "sqlgate.pgdriver", Database: handletest.Pq.Database, Driver: "pg"}
	handletest.Each(t, []handletest.Kind{handletest.PgxDB, handletest.Pq, own}, func(t *testing.T, k handletest.Kind) {
		sameAsPlain(t, k, func(inner *sql.DB) []string {
			db, ctx := bun.NewDB(inner, pgdialect.New()), t.Context()
			_, err := db.NewCreateTable().Model((*story)(nil)).Exec(ctx)
			Must(t, err)
			_, err = db.NewInsert().Model(&[]story{{Title: "one", Tags: []string{"a", "b"}}, {Title: "two"}}).Exec(ctx)
			Must(t, err)
			_, duplicate := db.NewInsert().Model(&story{Title: "one"}).Exec(ctx)
			if _, ok := errors.AsType[pgdriver.Error](duplicate); ok != (k == own) {
				t.Errorf("the error is a %T", duplicate)
			}
			handletest.Concurrently(t, 8, 5, func(int) error {
				return db.RunInTx(ctx, nil, func(ctx context.Context, tx bun.Tx) error {
					_, err := tx.NewUpdate().Model(&story{ID: 1}).Set("views = views + 1").WherePK().Exec(ctx)
					return err
				})
			})
			var all []story
			count, err := db.NewSelect().Model(&all).Order("id").Limit(1).ScanAndCount(ctx)
			if Must(t, err); count != 2 || all[0].Views != 40 {
				t.Errorf("got %v of %d; want the first of two, with 40 views", all, count)
			}
			return []string{describe(t, duplicate), fmt.Sprint(all)}
		})
	})
}
