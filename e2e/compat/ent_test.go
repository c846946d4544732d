package compat

import (
	"database/sql"
	"fmt"
	"testing"

	"entgo.io/ent/dialect"
	entsql "entgo.io/ent/dialect/sql"
	"entgo.io/ent/dialect/sql/sqlgraph"
	"entgo.io/ent/schema/field"

	"github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// A generated ent client hands its driver to sqlgraph, as this test does.
func TestEnt(t *testing.T) {
	handletest.Each(t, oneOfEachServer, func(t *testing.T, k handletest.Kind) {
		name := dialect.Postgres
		if k == handletest.MySQL {
			name = dialect.MySQL
		}
		sameAsPlain(t, k, func(db *sql.DB) []string {
			drv, ctx := entsql.OpenDB(name, db), t.Context()
			Must(t, drv.Exec(ctx, "create table pets (id serial primary key, name varchar(20) unique, meals int default 0)", []any{}, nil))
			id := sqlgraph.NewFieldSpec("id", field.TypeInt)
			create := func() (*sqlgraph.CreateSpec, error) {
				spec := sqlgraph.NewCreateSpec("pets", sqlgraph.NewFieldSpec("id", field.TypeInt))
				spec.SetField("name", field.TypeString, "Rex")
				return spec, sqlgraph.CreateNode(ctx, drv, spec)
			}
			pet, err := create()
			Must(t, err)
			_, duplicate := create()
			Equal(t, "a constraint error", sqlgraph.IsUniqueConstraintError(duplicate), true)
			handletest.Concurrently(t, 8, 5, func(int) error {
				spec := sqlgraph.NewUpdateSpec("pets", []string{"id"}, &sqlgraph.FieldSpec{Column: "id", Type: field.TypeInt, Value: pet.ID.Value})
				spec.AddField("meals", field.TypeInt, 1)
				return sqlgraph.UpdateNode(ctx, drv, spec) // in a transaction
			})
			fed := sqlgraph.NewQuerySpec("pets", nil, id)
			fed.Predicate = func(s *entsql.Selector) { s.Where(entsql.EQ("meals", 40)) }
			Equal(t, "pets with 40 meals", Got(sqlgraph.CountNodes(ctx, drv, fed)), 1)
			return []string{describe(t, duplicate), fmt.Sprint(pet.ID.Value)}
		})
	})
}
