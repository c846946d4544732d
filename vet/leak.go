package vet

import (
	"fmt"
	"go/token"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// acquisitions returns the resources that fn opens.
func (c *checker) acquisitions(fn *ssa.Function) []resource {
	var found []resource
	for instr := range instructions(fn) {
		call, ok := instr.(*ssa.Call)
		if !ok {
			continue
		}
		if k := resultKind(call.Call.Signature()); k != nil && c.opens(&call.Call, k) {
			res := resource{kind: k, fn: fn, call: call}
			if recv := receiver(&call.Call); recv != nil && isPool(recv.Type()) {
				res.source = origin(recv)
			}
			found = append(found, res)
		}
	}
	return found
}

// opens reports whether a call's result of kind k is the caller's to end.
func (c *checker) opens(call *ssa.CallCommon, k *kind) bool {
	name, recv := calleeName(call), receiver(call)
	var from *kind
	if recv != nil {
		from = kindOf(recv.Type())
	}
	switch {
	case from == txKind && k == txKind: // a savepoint ends with its transaction
		return false
	case from == batchKind && k != batchKind: // closing the batch closes these
		return false
	}
	if s := c.summaryOf(callee(call)); s != nil && s.HasResults && (s.Opens || !wrapsTx(call)) {
		return s.Opens
	}
	switch fromPool := recv != nil && isPool(recv.Type()); {
	case k == stmtKind && !fromPool && from != connKind:
		return false // a transaction closes its statements, and an interface may be one
	case k == connKind && !fromPool && !returnsError(call.Signature()):
		return false // a getter
	}
	return hasPrefix(name, k.openers...) || k == rowsKind && name == "" && returnsError(call.Signature())
}

// wrapsTx reports whether a call returns a transaction of a type that is not
// a driver's. Its summary cannot show that the wrapper is newly opened.
func wrapsTx(call *ssa.CallCommon) bool {
	results := call.Signature().Results()
	return results.Len() == 2 && kinds[typeName(results.At(0).Type())] == nil
}

func (c *checker) checkLeak(res resource) {
	w := (&walk{checker: c, resource: res, errorEnds: sqlTxOf(res) != nil}).run()
	if w.leak == nil {
		return
	}
	problem := fmt.Sprintf(res.kind.problem, describe(res.call))
	if w.leak == res.call {
		c.report(leakCheck, res.call.Pos(), problem+" before the loop comes round again", token.NoPos, "")
		return
	}
	endsProcess := c.pass.Pkg.Name() == "main" && res.fn == res.fn.Pkg.Func("main")
	if endsProcess || cancelEnds(res) || c.parentEnds(res) {
		return
	}
	exit := w.leak.Pos()
	if res.fn.Syntax() == nil { // the initializer of a package-level variable
		c.report(leakCheck, res.call.Pos(), problem, token.NoPos, "")
		return
	}
	if !exit.IsValid() {
		exit = res.fn.Syntax().End() - 1 // the closing brace
	}
	c.report(leakCheck, res.call.Pos(), fmt.Sprintf("%s when the function returns %s; %s", problem, c.atLine(exit), res.kind.advice), exit, "returns here")
}

// cancelEnds reports whether database/sql will end the resource because the
// function defers the cancellation of its context.
func cancelEnds(res resource) bool {
	if pkg := calleePackage(&res.call.Call); pkg != sqlPath && pkg != sqlxPath || res.kind == stmtKind || res.kind == connKind {
		return false
	}
	return slices.ContainsFunc(res.call.Call.Args, func(arg ssa.Value) bool {
		if typeName(arg.Type()) != "context.Context" {
			return false
		}
		ctx, ok := lastSet(arg).(*ssa.Extract)
		if !ok {
			return false
		}
		for instr := range instructions(res.fn) {
			if d, ok := instr.(*ssa.Defer); ok && !d.Call.IsInvoke() && hasPrefix(typeName(d.Call.Value.Type()), "context.Cancel") {
				if cancel, ok := lastSet(d.Call.Value).(*ssa.Extract); ok && cancel.Tuple == ctx.Tuple {
					return true
				}
			}
		}
		return false
	})
}

// lastSet returns v or, if v reads a variable, the last value that the source
// assigns to it.
func lastSet(v ssa.Value) ssa.Value {
	if p := placeOf(v); p.path == "*" && isVariable(p.root) {
		if stored := stores(p.root); len(stored) > 0 {
			return stored[len(stored)-1]
		}
	}
	return v
}

// sqlTxOf returns the database/sql transaction that opened the resource, or
// nil. The end of such a transaction closes its rows.
func sqlTxOf(res resource) ssa.Value {
	if recv := receiver(&res.call.Call); recv != nil && (typeName(recv.Type()) == sqlPath+".Tx" || typeName(recv.Type()) == sqlxPath+".Tx") {
		return recv
	}
	return nil
}

// parentEnds reports whether the resource is rows of a database/sql
// transaction that this function began. Rows that nobody reads are still
// reported: they are in the way of the next statement.
func (c *checker) parentEnds(res resource) bool {
	recv := sqlTxOf(res)
	if recv == nil {
		return false
	}
	begun := origin(recv).root
	if result, ok := begun.(*ssa.Extract); ok {
		begun = result.Tuple
	}
	if !slices.ContainsFunc(c.acquisitions(res.fn), func(tx resource) bool { return tx.call == begun }) {
		return false
	}
	for v := range results(res.call) {
		if kindOf(v.Type()) == res.kind && len(*v.Referrers()) > 0 {
			return true
		}
	}
	return false
}
