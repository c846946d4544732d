package vet

import (
	"cmp"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// executeCall applies a call, go or defer, and reports whether the path goes on.
func (w *walk) executeCall(instr ssa.CallInstruction, s *state) bool {
	common := instr.Common()
	call, _ := instr.(*ssa.Call)
	name := calleeName(common)
	if call != nil && common.IsInvoke() && (hasPrefix(name, "Fatal", "Panic") || name == "FailNow") {
		return false // a logger or a testing.TB that does not return
	}
	if call != nil && call == w.call {
		if !s.open {
			w.open(s)
			return true
		}
		if !s.carried() {
			w.leak = cmp.Or[ssa.Instruction](w.leak, call)
			return false
		}
	}

	var onResult, onError belief
	if recv := receiver(common); recv != nil && (s.get(recv) == held || s.get(recv) == lent) {
		switch {
		case slices.Contains(w.kind.enders, name):
			return w.endBy(instr)
		case slices.Contains(w.kind.endsIfFalse, name):
			onResult = endedIfNo
		case slices.Contains(w.kind.endsIfError, name):
			onError = endedIfYes
		}
	}
	fromError := false
	for i, arg := range common.Args {
		fromError = fromError || s.derived(arg)
		switch b := s.get(arg); {
		case s.holds(arg):
			return w.endBy(instr)
		case b != held && b != lent, arg == receiver(common) && isDriver(calleePackage(common)):
		case b == lent:
			if w.kind == pgxRowsKind {
				onError = endedIfYes // presumably a failed Scan
			}
		default:
			switch w.useBy(instr, i) {
			case takes:
				return w.endBy(instr)
			case passes:
				onResult = held
			case drains:
				onError = endedIfNo
			case borrows:
				if w.kind == pgxRowsKind {
					onError = endedIfYes
				}
			}
		}
	}
	if call == nil {
		return true
	}
	for v := range results(call) {
		b := onResult
		if isError(v.Type()) {
			b = onError
		}
		if b == unknown && fromError && s.open {
			b = fromOpened
		}
		s.overwrite(place{root: v}, b)
	}
	return true
}

// open applies the opening call, on the assumption that it succeeds.
func (w *walk) open(s *state) {
	s.open = true
	for v := range results(w.call) {
		switch {
		case kindOf(v.Type()) == w.kind:
			s.overwrite(place{root: v}, held)
		case isError(v.Type()):
			s.overwrite(place{root: v}, opened)
		default:
			s.overwrite(place{root: v}, fromOpened) // an "ok", say
		}
	}
}

// endBy is end for a call, which may be deferred.
func (w *walk) endBy(instr ssa.Instruction) bool {
	if _, deferred := instr.(*ssa.Defer); deferred && w.visit != nil {
		return true
	}
	return w.end()
}

// useBy says what a call does with the resource, which is its argument i.
func (w *walk) useBy(instr ssa.CallInstruction, i int) use {
	common := instr.Common()
	if fn := callee(common); fn != nil {
		if s := w.summaryOf(fn); s != nil && i < len(s.Params) {
			return s.Params[i]
		}
		if common.Args[i] == receiver(common) || calleePackage(common) == sqlPath {
			return borrows // as in tx.Stmt(stmt)
		}
		return takes
	}
	// The callee is unknown. A function that goes on to end the resource
	// itself has only lent it.
	for b := range search(instr.Block(), func(b *ssa.BasicBlock) []*ssa.BasicBlock { return b.Succs }) {
		for _, later := range b.Instrs {
			if later, ok := later.(ssa.CallInstruction); ok && w.endsDirectly(later.Common(), common.Args[i]) {
				return borrows
			}
		}
	}
	return takes
}

func (w *walk) endsDirectly(call *ssa.CallCommon, v ssa.Value) bool {
	recv, name := receiver(call), calleeName(call)
	return recv != nil && origin(recv).root == origin(v).root &&
		(slices.Contains(w.kind.enders, name) || slices.Contains(w.kind.endsIfFalse, name))
}

func (w *walk) executeClosure(mc *ssa.MakeClosure, s *state) bool {
	for _, bound := range mc.Bindings {
		if s.get(bound) == held && w.methodValueTakes(mc) || s.holds(bound) && w.closureTakes(mc, bound) {
			return w.end()
		}
	}
	return true
}

// methodValueTakes reports whether a method value of the resource, such as
// rows.Close or rows.Scan, may end it or keep it in use.
func (w *walk) methodValueTakes(mc *ssa.MakeClosure) bool {
	method := mc.Fn.(*ssa.Function).Object()
	return method == nil || w.kind == stmtKind ||
		slices.Contains(slices.Concat(w.kind.enders, w.kind.endsIfFalse, w.kind.endsIfError), method.Name())
}

// closureTakes reports whether a closure that captures the resource's variable
// may end it, or may outlive the function.
func (w *walk) closureTakes(mc *ssa.MakeClosure, variable ssa.Value) bool {
	onlyDeferred, outlives := true, false
	for _, ref := range *mc.Referrers() {
		_, deferred := ref.(*ssa.Defer)
		call, called := ref.(*ssa.Call)
		onlyDeferred = onlyDeferred && deferred
		// Only a statement is of use long after it was opened, so only then is
		// a callback presumed to be kept.
		outlives = outlives || !deferred && (!called || call.Call.Value != mc && w.kind == stmtKind)
	}
	if onlyDeferred && w.visit != nil {
		return false
	}
	fn := mc.Fn.(*ssa.Function)
	free := fn.FreeVars[slices.Index(mc.Bindings, variable)]
	if outlives || fn.Syntax() == nil {
		return true
	}
	inner := (&walk{checker: w.checker, resource: resource{kind: w.kind, fn: fn, given: free}}).run()
	return inner.ended || inner.returned || inner.drained
}
