package dialect

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// errNoUndo is the error of Save for a setting that cannot be put back.
var errNoUndo = errors.New("the setting cannot be read")

// Saved is what a setting was before a holder changed it.
type Saved struct {
	Name string
	// Exists is false if the server did not know the name.
	Exists bool
	value  string // PostgreSQL's value, or the MySQL expression that has it
}

// Save reads a setting that is about to change. slot is different for each
// setting that is saved at one time. shield puts a savepoint around the read,
// since on PostgreSQL a read that fails would abort the open transaction.
func (d *Dialect) Save(ctx context.Context, s Session, name string, slot int, shield bool) (Saved, error) {
	switch {
	case name == Unnamed:
		return Saved{}, errNoUndo
	case d.Database == MySQL:
		return saveMySQL(ctx, s, name, slot)
	case shield:
		if err := s.Exec(ctx, "savepoint poolgate"); err != nil {
			return Saved{}, err
		}
	}
	// Unlike a SELECT, SHOW does not fix the transaction's snapshot.
	row, err := s.Ask(ctx, `show "`+strings.ReplaceAll(name, `"`, `""`)+`"`)
	if shield {
		end := "release poolgate"
		if err != nil {
			end = "rollback to poolgate; " + end
		}
		if err := s.Exec(ctx, end); err != nil {
			return Saved{}, err
		}
	}
	if SQLState(err) == "42704" { // undefined_object
		return Saved{Name: name}, nil
	}
	return Saved{name, true, strings.Join(row, "")}, err
}

// saveMySQL keeps the value on the server, so that it keeps its type.
func saveMySQL(ctx context.Context, s Session, name string, slot int) (Saved, error) {
	switch name {
	case databaseSetting:
		row, err := s.Ask(ctx, "select database()")
		if err != nil || strings.Join(row, "") == "" {
			return Saved{}, errors.Join(err, errNoUndo)
		}
		return Saved{name, true, backquote(row[0])}, nil
	case "timestamp": // it reads as the current time, and setting that would freeze the session's clock
		return Saved{name, true, "DEFAULT"}, nil
	case roleSetting, "insert_id", "rand_seed1", "rand_seed2":
		return Saved{}, errNoUndo
	}
	keeper := fmt.Sprint("@poolgate_", slot)
	err := s.Exec(ctx, "SET "+keeper+" = "+mysqlVariable(name))
	if MySQLNumber(err) == erUnknownVariable {
		return Saved{Name: name}, nil
	}
	return Saved{name, true, keeper}, err
}

func backquote(name string) string { return "`" + strings.ReplaceAll(name, "`", "``") + "`" }

func mysqlVariable(name string) string {
	if user, ok := strings.CutPrefix(name, "@"); ok {
		return "@" + backquote(user)
	}
	return "@@session." + backquote(name)
}

// Undo returns the statements that put settings back as they were saved.
func (d *Dialect) Undo(saved []Saved) []string {
	if d.Database == MySQL {
		return undoMySQL(saved)
	}
	// The user and the role decide who may set the rest.
	rank := func(s Saved) int { return slices.Index([]string{"role", "session_authorization"}, s.Name) }
	var calls []string
	for _, s := range slices.SortedStableFunc(slices.Values(saved), func(a, b Saved) int { return rank(b) - rank(a) }) {
		// Reset first, and set the old value only if that differs. A setting that was at
		// its default then still follows later changes of the default.
		name, value := literal(s.Name), literal(s.value)
		reset := "pg_catalog.set_config(" + name + ", null, false)"
		if s.Exists {
			calls = append(calls, "case when "+reset+" is distinct from "+value+" then pg_catalog.set_config("+name+", "+value+", false) end")
		} else {
			calls = append(calls, "case when pg_catalog.current_setting("+name+", true) is not null then "+reset+" end")
		}
	}
	return []string{"select " + strings.Join(calls, ", ")}
}

func literal(s string) string {
	return "E'" + strings.NewReplacer(`\`, `\\`, `'`, `''`).Replace(s) + "'"
}

func undoMySQL(saved []Saved) (statements []string) {
	var assignments []string
	// Backwards, since a setting that was saved later may show an earlier change.
	for _, s := range slices.Backward(saved) {
		if s.Name == databaseSetting {
			statements = append(statements, "USE "+s.value)
		} else if s.Exists {
			assignments = append(assignments, mysqlVariable(s.Name)+" = "+s.value)
		}
	}
	if assignments != nil {
		statements = append(statements, "SET "+strings.Join(assignments, ", "))
	}
	return statements
}
