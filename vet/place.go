package vet

import (
	"go/token"
	"go/types"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// place names a value by how it is reached from a root: ".2" selects a field
// and "*" follows a pointer. Two reads of s.db are two SSA values, but one place.
type place struct {
	root ssa.Value
	path string
}

func (p place) plus(path string) place { return place{p.root, p.path + path} }

// value returns the root if the place is nothing more, else nil.
func (p place) value() ssa.Value {
	if p.path != "" {
		return nil
	}
	return p.root
}

func placeOf(v ssa.Value) place {
	switch v := v.(type) {
	case *ssa.UnOp:
		if v.Op == token.MUL {
			if field, ok := v.X.(*ssa.FieldAddr); ok && isPool(field.X.Type()) {
				return placeOf(field.X) // the *sql.DB in a *sqlx.DB
			}
			return placeOf(v.X).plus("*")
		}
	case *ssa.FieldAddr:
		return placeOf(v.X).plus("." + strconv.Itoa(v.Field) + ";")
	case *ssa.Field:
		return placeOf(v.X).plus("." + strconv.Itoa(v.Field) + ";*")
	case *ssa.Call:
		// A gated pool's handles share its connections.
		if name := calleeName(&v.Call); (name == "Pgx" || name == "DB") && !v.Call.IsInvoke() &&
			strings.HasPrefix(calleePackage(&v.Call), "github.com/poolgate/poolgate/") && isPool(v.Type()) && len(v.Call.Args) == 1 {
			return placeOf(v.Call.Args[0]).plus(".pool;")
		}
	}
	return place{root: v}
}

// origin is placeOf, but sees through conversions, captured variables and
// variables that are set only once.
func origin(v ssa.Value) place {
	p := placeOf(v)
	for range 16 { // a variable can be defined in terms of itself
		var from ssa.Value
		path := p.path
		switch root := p.root.(type) {
		case *ssa.MakeInterface:
			from = root.X
		case *ssa.ChangeInterface:
			from = root.X
		case *ssa.FreeVar:
			from = binding(root)
		case *ssa.Alloc:
			from, path = onlyStore(root), strings.TrimPrefix(path, "*")
		}
		if from == nil {
			break
		}
		p = placeOf(from).plus(path)
	}
	return p
}

// binding returns the enclosing function's variable behind v.
func binding(v *ssa.FreeVar) ssa.Value {
	if fn := v.Parent(); fn.Parent() != nil {
		for _, ref := range *fn.Referrers() {
			if mc, ok := ref.(*ssa.MakeClosure); ok {
				return mc.Bindings[slices.Index(fn.FreeVars, v)]
			}
		}
	}
	return nil
}

// onlyStore returns the one value that a variable is ever set to, or nil.
func onlyStore(variable *ssa.Alloc) ssa.Value {
	if stored := stores(variable); len(stored) == 1 {
		return stored[0]
	}
	return nil
}

func stores(variable ssa.Value) []ssa.Value {
	var stored []ssa.Value
	for _, ref := range *variable.Referrers() {
		switch ref := ref.(type) {
		case *ssa.Store:
			if ref.Addr == variable {
				stored = append(stored, ref.Val)
			}
		case *ssa.MakeClosure:
			for i, bound := range ref.Bindings {
				if bound == variable {
					stored = append(stored, stores(ref.Fn.(*ssa.Function).FreeVars[i])...)
				}
			}
		}
	}
	return stored
}

// isVariable reports whether addr is a variable of the function itself, as
// opposed to a field, an element, a global or a captured variable.
func isVariable(addr ssa.Value) bool {
	_, ok := addr.(*ssa.Alloc)
	return ok
}

// fieldType returns the type of the field whose address v is.
func fieldType(v *ssa.FieldAddr) types.Type { return v.Type().(*types.Pointer).Elem() }
