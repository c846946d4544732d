package vet

import (
	"go/token"
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// maxSteps bounds the work on one resource in one function. Past it the walk
// gives up, and reports no more than it has found.
const maxSteps = 20000

// resource is one thing that must be ended, seen from one function.
type resource struct {
	kind   *kind
	fn     *ssa.Function
	call   *ssa.Call // opens it; nil if it is given
	given  ssa.Value // a parameter, or a captured variable that holds it
	source place     // the pool that a transaction came from, if known
}

// walk follows every path on which a resource is open.
type walk struct {
	*checker
	resource

	// visit, if set, sees each instruction that runs while the resource is
	// open. A deferred end then does not stop a path, since it has yet to run.
	visit func(ssa.Instruction, *state)

	// errorEnds says that returning an error is no leak, since the caller then
	// rolls back the transaction that the resource belongs to.
	errorEnds bool

	leak     ssa.Instruction // a return, or the opening call again, reached while open
	returned bool            // a path returns the resource
	ended    bool            // a path ends it or hands it on
	drained  bool            // a path reads rows to their end

	remember map[place]bool
	leadsIn  map[*ssa.BasicBlock]bool // blocks from which the opening call can be reached
	todo     []step
	seen     map[stepKey]bool
	ids      map[place]int
}

type step struct {
	block *ssa.BasicBlock
	state *state
}

type stepKey struct {
	block   *ssa.BasicBlock
	open    bool
	beliefs string
}

// run starts at the function's entry even if the resource is opened later, to
// learn the conditions under which it is opened.
func (w *walk) run() *walk {
	w.remember, w.seen, w.ids = worthRemembering(w.fn), map[stepKey]bool{}, map[place]int{}
	s := &state{open: w.call == nil, beliefs: map[place]belief{}}
	switch given := w.given.(type) {
	case *ssa.Parameter:
		s.set(place{root: given}, held)
	case *ssa.FreeVar:
		s.set(place{given, "*"}, held)
	default:
		w.leadsIn = search(w.call.Block(), func(b *ssa.BasicBlock) []*ssa.BasicBlock { return b.Preds })
	}
	w.todo = []step{{w.fn.Blocks[0], s}}
	for len(w.todo) > 0 {
		if len(w.seen) > maxSteps {
			w.ended = true
			break
		}
		next := w.pop()
		w.runBlock(next.block, next.state)
	}
	return w
}

// pop goes breadth first, to name the nearest return. Where there are too many
// paths for that it goes depth first, so that some are followed to their end.
func (w *walk) pop() (next step) {
	if last := len(w.todo) - 1; len(w.seen) > maxSteps/2 {
		next, w.todo = w.todo[last], w.todo[:last]
	} else {
		next, w.todo = w.todo[0], w.todo[1:]
	}
	return next
}

func (w *walk) runBlock(b *ssa.BasicBlock, s *state) {
	for _, instr := range b.Instrs {
		if s.open && w.visit != nil {
			w.visit(instr, s)
		}
		switch instr := instr.(type) {
		case *ssa.Phi, *ssa.Extract: // set by follow, and by their call
		case *ssa.Jump:
			w.follow(b, b.Succs[0], s)
		case *ssa.If:
			w.branch(instr, s)
		case *ssa.Return:
			w.leave(instr, s)
		default:
			if !w.execute(instr, s) {
				return
			}
		}
	}
}

func (w *walk) leave(ret *ssa.Return, s *state) {
	switch {
	case !s.open:
	case slices.ContainsFunc(ret.Results, func(v ssa.Value) bool { return s.get(v) == held }):
		w.returned = true
	case slices.ContainsFunc(ret.Results, s.holds):
		w.ended = true
	case w.errorEnds && returnsError(w.fn.Signature) && s.get(ret.Results[len(ret.Results)-1]) == yes:
	case w.leak == nil:
		w.leak = ret
	}
}

func (w *walk) branch(instr *ssa.If, s *state) {
	from, b := instr.Block(), s.get(instr.Cond)
	for i, outcome := range []belief{yes, no} {
		switch to := from.Succs[i]; {
		case b == outcome.not():
		case b == endedIfYes && outcome == yes, b == endedIfNo && outcome == no:
			w.drained = w.drained || !failure(instr.Cond, outcome)
		case b == fromOpened && !w.usedFrom(to) && w.usedFrom(from.Succs[1-i]):
			// The side that never touches the resource is where opening failed.
		default:
			next := s.clone()
			if subject, negated := question(instr.Cond); b == unknown && (w.remember[subject] || w.errorEnds && s.open && failure(instr.Cond, outcome)) {
				next.set(subject, beliefOf((outcome == yes) != negated))
			}
			w.follow(from, to, next)
		}
	}
}

// failure reports whether this outcome of cond means that an error is not nil.
func failure(cond ssa.Value, outcome belief) bool {
	x, equal := nilTest(cond)
	return x != nil && equal == (outcome == no)
}

// usedFrom reports whether the code from start on mentions a value of the
// resource's kind, before the opening call runs again.
func (w *walk) usedFrom(start *ssa.BasicBlock) bool {
	for b := range search(start, func(b *ssa.BasicBlock) []*ssa.BasicBlock {
		if b == w.call.Block() {
			return nil
		}
		return b.Succs
	}) {
		for _, instr := range b.Instrs {
			for _, op := range instr.Operands(nil) {
				if _, isConst := (*op).(*ssa.Const); *op != nil && !isConst && b != w.call.Block() && kindOf((*op).Type()) == w.kind {
					return true
				}
			}
		}
	}
	return false
}

// follow takes an edge, and queues its target unless that was seen in this state.
func (w *walk) follow(from, to *ssa.BasicBlock, s *state) {
	if !s.open && !w.leadsIn[to] {
		return
	}
	edge, before := slices.Index(to.Preds, from), s.clone()
	for _, instr := range to.Instrs {
		if phi, ok := instr.(*ssa.Phi); ok {
			s.overwrite(place{root: phi}, before.get(phi.Edges[edge]))
		}
	}
	for p := range s.beliefs {
		// A value is out of scope where its definition does not dominate.
		if def, ok := p.root.(ssa.Instruction); ok && !def.Block().Dominates(to) {
			delete(s.beliefs, p)
		} else if _, ok := w.ids[p]; !ok {
			w.ids[p] = len(w.ids)
		}
	}
	var beliefs []byte
	for p, b := range s.beliefs {
		id := w.ids[p]
		beliefs = append(beliefs, make([]byte, max(0, id+1-len(beliefs)))...)
		beliefs[id] = byte(b)
	}
	if key := (stepKey{to, s.open, string(beliefs)}); !w.seen[key] {
		w.seen[key] = true
		w.todo = append(w.todo, step{to, s})
	}
}

// execute applies one instruction, and reports whether the path goes on.
func (w *walk) execute(instr ssa.Instruction, s *state) bool {
	var result belief
	switch instr := instr.(type) {
	case ssa.CallInstruction:
		return w.executeCall(instr, s)
	case *ssa.MakeClosure:
		return w.executeClosure(instr, s)
	case *ssa.Store:
		return w.executeStore(instr, s)
	case *ssa.UnOp:
		if instr.Op == token.MUL {
			if result = s.beliefs[placeOf(instr)]; s.get(instr.X) == held {
				result = held // a copy, for a method with a value receiver
			}
		}
	case *ssa.FieldAddr:
		if s.get(instr.X) == held && kindOf(fieldType(instr)) == w.kind {
			s.set(placeOf(instr).plus("*"), held) // the *sql.Tx in a *sqlx.Tx
		}
	case *ssa.Field:
		if s.get(instr.X) == held && kindOf(instr.Type()) == w.kind {
			result = held
		}
	case *ssa.MakeInterface:
		result = w.convert(s.get(instr.X), instr.Type())
	case *ssa.ChangeInterface:
		result = w.convert(s.get(instr.X), instr.Type())
	case *ssa.BinOp: // state.get computes these
	default: // a map, a channel, a type assertion and the like
		for _, op := range instr.Operands(nil) {
			switch {
			case *op == nil:
			case s.get(*op) == held || s.holds(*op):
				return w.end()
			case s.derived(*op):
				result = fromOpened
			}
		}
	}
	if v, ok := instr.(ssa.Value); ok {
		s.overwrite(place{root: v}, result)
		if _, ok := v.Type().(*types.Tuple); ok {
			for _, ref := range *v.Referrers() {
				if e, ok := ref.(*ssa.Extract); ok {
					s.overwrite(place{root: e}, result)
				}
			}
		}
	}
	return true
}

// end stops a path on which the resource is ended, or is now someone else's.
func (w *walk) end() bool {
	w.ended = true
	return false
}

func (w *walk) convert(b belief, to types.Type) belief {
	switch {
	case b == held && !w.kind.canEnd(to):
		return lent
	case b == yes || b == no:
		return unknown
	}
	return b
}

func (w *walk) executeStore(store *ssa.Store, s *state) bool {
	b := s.get(store.Val)
	if s.holds(store.Val) || b == held && !isVariable(store.Addr) {
		return w.end()
	}
	// A statement that is kept for later use is meant to stay open.
	if b == lent && w.kind == stmtKind && !isVariable(store.Addr) {
		return w.end()
	}
	if b == held {
		for _, ref := range *store.Addr.Referrers() {
			// The variable was captured, or its address taken, before it was set.
			switch ref := ref.(type) {
			case *ssa.MakeClosure:
				if precedes(ref, store) && w.closureTakes(ref, store.Addr) {
					return w.end()
				}
			case *ssa.Defer:
				if precedes(ref, store) && w.visit == nil {
					return w.end()
				}
			}
		}
	}
	s.overwrite(placeOf(store.Addr).plus("*"), b)
	return true
}

// precedes reports whether a runs before b on every path to b.
func precedes(a, b ssa.Instruction) bool {
	if a.Block() == b.Block() {
		return slices.Index(a.Block().Instrs, a) < slices.Index(a.Block().Instrs, b)
	}
	return a.Block().Dominates(b.Block())
}
