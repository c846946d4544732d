package vet

import (
	"fmt"
	"go/token"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// checkInside reports what should not happen while a transaction is open.
func (c *checker) checkInside(tx resource) {
	var since token.Pos
	inside := "inside the transaction that this function is given"
	if tx.call != nil {
		since = tx.call.Pos()
		inside = "inside the transaction begun " + c.atLine(since)
	}
	const note = "the transaction begins here"
	source := poolAt(tx.source)
	w := &walk{checker: c, resource: tx}
	w.visit = func(instr ssa.Instruction, s *state) {
		if wait, via := c.waitIn(instr); wait != "" {
			if via != "" {
				wait += " in " + via
			}
			c.report(waitCheck, instr.Pos(), fmt.Sprintf("%s %s keeps a connection and its locks waiting", wait, inside), since, note)
		}
		if tx.source.root == nil || instr == tx.call {
			return
		}
		if slices.Contains(c.poolsUsedBy(instr, func(v ssa.Value) bool { return s.get(v) == held }), source) {
			c.report(nestedCheck, instr.Pos(), fmt.Sprintf("%s takes a second connection from the same pool %s; that deadlocks when the pool is full",
				describe(instr.(*ssa.Call)), inside), since, note)
		}
	}
	w.run()
}

func describe(call *ssa.Call) string {
	if name := calleeName(&call.Call); name != "" {
		return name
	}
	return "this call"
}

// waitIn describes how instr waits, if it does, and names the function of this
// module through which it does so. Other modules are not looked into: they may
// be the very way to the database.
func (c *checker) waitIn(instr ssa.Instruction) (wait, via string) {
	switch instr := instr.(type) {
	case *ssa.UnOp:
		if timer, ok := instr.X.(*ssa.Call); ok && instr.Op == token.ARROW && calleePackage(&timer.Call) == "time" {
			return "sleep (time." + calleeName(&timer.Call) + ")", ""
		}
	case *ssa.Call:
		if wait := waitOf(&instr.Call); wait != "" {
			return wait, ""
		}
		// A function that takes a transaction gets the finding itself.
		if s := c.summaryOf(callee(&instr.Call)); s != nil && s.Module == c.module() && !s.TakesTx {
			return s.Wait, calleeName(&instr.Call)
		}
	}
	return "", ""
}

// pool is the origin of a pool. A global goes by name, since each package's
// analysis has its own SSA values.
type pool struct {
	place
	global string
}

func poolAt(p place) pool {
	if g, ok := p.root.(*ssa.Global); ok {
		return pool{place{path: p.path}, g.String()}
	}
	return pool{place: p}
}

// poolsUsedBy returns what instr takes a connection from, directly or in a
// callee. isTx tells which values are the open transaction.
func (c *checker) poolsUsedBy(instr ssa.Instruction, isTx func(ssa.Value) bool) []pool {
	call, ok := instr.(*ssa.Call)
	if !ok {
		return nil
	}
	common := &call.Call
	var used []pool
	if recv := receiver(common); recv != nil && takesConnection(calleeName(common)) {
		if isPool(recv.Type()) || common.IsInvoke() && hasMethod(recv.Type(), "Exec", "ExecContext", "Query", "QueryContext", "QueryRow", "QueryRowContext") {
			return []pool{poolAt(origin(recv))}
		}
	}
	if isDriver(calleePackage(common)) && takesConnection(calleeName(common)) && receiver(common) == nil {
		for _, arg := range common.Args { // pgx.BeginFunc(ctx, pool, ...), sqlx.Get(db, ...)
			if iface, ok := arg.(*ssa.MakeInterface); ok && isPool(iface.X.Type()) {
				used = append(used, poolAt(origin(arg)))
			}
		}
	}
	s := c.summaryOf(callee(common))
	if s == nil || s.TakesTx && !slices.ContainsFunc(common.Args, isTx) {
		return used
	}
	for _, u := range s.Pools {
		if u.Global != "" {
			used = append(used, pool{place{path: u.Path}, u.Global})
		} else if u.Param < len(common.Args) {
			used = append(used, poolAt(origin(common.Args[u.Param]).plus(u.Path)))
		}
	}
	return used
}

// callbackSource returns the pool of the transaction that a function literal
// is given, as in pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { ... }): the
// one pool among the arguments of the call that the literal is passed to.
func callbackSource(fn *ssa.Function) place {
	if fn.Parent() == nil {
		return place{}
	}
	var pools []place
	for instr := range instructions(fn.Parent()) {
		call, ok := instr.(*ssa.Call)
		if !ok || !slices.ContainsFunc(call.Call.Args, func(v ssa.Value) bool { return isLiteral(v, fn) }) {
			continue
		}
		for _, arg := range call.Call.Args {
			if iface, ok := arg.(*ssa.MakeInterface); ok {
				arg = iface.X
			}
			if isPool(arg.Type()) {
				pools = append(pools, origin(arg))
			}
		}
	}
	if len(pools) != 1 {
		return place{}
	}
	return pools[0]
}

func isLiteral(v ssa.Value, fn *ssa.Function) bool {
	switch v := v.(type) {
	case *ssa.ChangeType:
		return isLiteral(v.X, fn)
	case *ssa.MakeClosure:
		return v.Fn == fn
	}
	return v == fn
}
