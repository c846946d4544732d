package vet

import (
	"go/token"
	"go/types"
	"iter"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// callee returns the function that a call is known to reach, or nil. An
// instance of a generic function stands for the function itself.
func callee(call *ssa.CallCommon) *ssa.Function {
	fn := call.StaticCallee()
	if fn == nil {
		// A closure that is kept in a variable which other closures capture.
		if mc, ok := origin(call.Value).value().(*ssa.MakeClosure); ok && !call.IsInvoke() {
			fn, _ = mc.Fn.(*ssa.Function)
		}
	}
	if fn != nil && fn.Origin() != nil {
		return fn.Origin()
	}
	return fn
}

// calleeObject returns the declared function or method of a call, or nil.
func calleeObject(call *ssa.CallCommon) *types.Func {
	if call.IsInvoke() {
		return call.Method
	}
	var obj *types.Func
	if fn := callee(call); fn != nil {
		obj, _ = fn.Object().(*types.Func)
	}
	return obj
}

func calleeName(call *ssa.CallCommon) string {
	if obj := calleeObject(call); obj != nil {
		return obj.Name()
	}
	return ""
}

func calleePackage(call *ssa.CallCommon) string {
	if obj := calleeObject(call); obj != nil && obj.Pkg() != nil {
		return obj.Pkg().Path()
	}
	return ""
}

// receiver returns the receiver of a method call, or nil.
func receiver(call *ssa.CallCommon) ssa.Value {
	if call.IsInvoke() {
		return call.Value
	}
	if fn := call.StaticCallee(); fn != nil && fn.Signature.Recv() != nil && len(call.Args) > 0 {
		return call.Args[0]
	}
	return nil
}

// results yields the values through which a call's results are read.
func results(call *ssa.Call) iter.Seq[ssa.Value] {
	return func(yield func(ssa.Value) bool) {
		if _, ok := call.Type().(*types.Tuple); !ok {
			yield(call)
			return
		}
		for _, ref := range *call.Referrers() {
			if e, ok := ref.(*ssa.Extract); ok && !yield(e) {
				return
			}
		}
	}
}

func returnsError(sig *types.Signature) bool {
	n := sig.Results().Len()
	return n > 0 && isError(sig.Results().At(n-1).Type())
}

func instructions(fn *ssa.Function) iter.Seq[ssa.Instruction] {
	return func(yield func(ssa.Instruction) bool) {
		for _, b := range fn.Blocks {
			for _, instr := range b.Instrs {
				if !yield(instr) {
					return
				}
			}
		}
	}
}

// txParams returns the parameters, other than the receiver, that are transactions.
func txParams(fn *ssa.Function) []*ssa.Parameter {
	params := fn.Params
	if fn.Signature.Recv() != nil && len(params) > 0 {
		params = params[1:]
	}
	return slices.DeleteFunc(slices.Clone(params), func(p *ssa.Parameter) bool { return kindOf(p.Type()) != txKind })
}

// search returns the blocks that next leads to from start, start included.
func search(start *ssa.BasicBlock, next func(*ssa.BasicBlock) []*ssa.BasicBlock) map[*ssa.BasicBlock]bool {
	seen := map[*ssa.BasicBlock]bool{start: true}
	for todo := []*ssa.BasicBlock{start}; len(todo) > 0; todo = todo[1:] {
		for _, b := range next(todo[0]) {
			if !seen[b] {
				seen[b] = true
				todo = append(todo, b)
			}
		}
	}
	return seen
}

// nilTest takes apart "x == nil" or "x != nil". x is nil for anything else.
func nilTest(v ssa.Value) (x ssa.Value, equal bool) {
	op, ok := v.(*ssa.BinOp)
	if !ok || (op.Op != token.EQL && op.Op != token.NEQ) {
		return nil, false
	}
	if c, ok := op.Y.(*ssa.Const); ok && c.IsNil() {
		return op.X, op.Op == token.EQL
	}
	if c, ok := op.X.(*ssa.Const); ok && c.IsNil() {
		return op.Y, op.Op == token.EQL
	}
	return nil, false
}
