package vet

import (
	"fmt"
	"go/constant"
	"go/token"
	"go/types"
	"maps"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// belief is what one path knows about a value.
type belief uint8

const (
	unknown belief = iota
	yes            // true, or not nil
	no             // false, or nil
	held           // the resource itself
	lent           // the resource, behind an interface that cannot end it
	// opened is the nil error of the call that opened the resource, and
	// fromOpened anything computed from it, such as errors.Is(err, ...).
	opened
	fromOpened
	endedIfYes // if this is true or not nil, the resource has been ended
	endedIfNo
)

func (b belief) not() belief {
	switch b {
	case yes:
		return no
	case no:
		return yes
	case endedIfYes:
		return endedIfNo
	case endedIfNo:
		return endedIfYes
	}
	return b
}

// state is what is known at one point of one path.
type state struct {
	open    bool // the resource has been opened
	beliefs map[place]belief
}

func (s *state) clone() *state { return &state{s.open, maps.Clone(s.beliefs)} }

func (s *state) set(p place, b belief) {
	if b == unknown {
		delete(s.beliefs, p)
	} else {
		s.beliefs[p] = b
	}
}

// overwrite gives p a new value, and forgets what was known through it.
func (s *state) overwrite(p place, b belief) {
	maps.DeleteFunc(s.beliefs, func(q place, _ belief) bool {
		return q.root == p.root && strings.HasPrefix(q.path, p.path)
	})
	s.set(p, b)
}

// get returns what is known about v. For a pointer or an interface, yes means
// that it is not nil.
func (s *state) get(v ssa.Value) belief {
	if b := s.beliefs[place{root: v}]; b != unknown {
		return b
	}
	switch v := v.(type) {
	case *ssa.Const:
		switch {
		case v.IsNil():
			return no
		case v.Value != nil && v.Value.Kind() == constant.Bool:
			return beliefOf(constant.BoolVal(v.Value))
		}
		return unknown
	case *ssa.MakeInterface:
		return yes
	case *ssa.Call:
		if fn := calleeObject(&v.Call); fn != nil && (fn.FullName() == "errors.New" || fn.FullName() == "fmt.Errorf") {
			return yes
		}
	case *ssa.UnOp:
		if v.Op == token.NOT {
			return s.get(v.X).not()
		}
	case *ssa.BinOp:
		if x, _ := nilTest(v); x == nil && (s.derived(v.X) || s.derived(v.Y)) {
			return fromOpened
		}
	}
	subject, negated := question(v)
	b := s.beliefs[subject]
	if x, _ := nilTest(v); x != nil {
		switch b = s.get(x); b {
		case held, lent:
			b = yes
		case opened:
			b = no
		}
	}
	if negated {
		return b.not()
	}
	return b
}

// derived reports whether v is, or comes from, the opening call's error.
func (s *state) derived(v ssa.Value) bool {
	b := s.get(v)
	return b == opened || b == fromOpened
}

// holds reports whether v is a variable or field that holds the resource.
func (s *state) holds(v ssa.Value) bool { return s.beliefs[placeOf(v).plus("*")] == held }

// carried reports whether a loop has carried the resource over in a variable.
func (s *state) carried() bool {
	for p, b := range s.beliefs {
		if _, ok := p.root.(*ssa.Phi); ok && b == held {
			return true
		}
	}
	return false
}

func beliefOf(b bool) belief {
	if b {
		return yes
	}
	return no
}

// question returns the place under which the answer to a condition is kept, so
// that "a == b" and "a != b" are one question.
func question(cond ssa.Value) (subject place, negated bool) {
	if x, equal := nilTest(cond); x != nil {
		return placeOf(x), equal
	}
	switch v := cond.(type) {
	case *ssa.UnOp:
		if v.Op == token.NOT {
			subject, negated = question(v.X)
			return subject, !negated
		}
	case *ssa.BinOp:
		if c, ok := v.Y.(*ssa.Const); ok {
			op := v.Op
			if positive, ok := negations[op]; ok {
				op, negated = positive, true
			}
			return measured(v.X).plus(fmt.Sprint(" ", op, c.Value)), negated
		}
	}
	return placeOf(cond), false
}

var negations = map[token.Token]token.Token{token.NEQ: token.EQL, token.LEQ: token.GTR, token.GEQ: token.LSS}

// measured is placeOf, but takes len(x) as a property of x.
func measured(v ssa.Value) place {
	if call, ok := v.(*ssa.Call); ok {
		if builtin, ok := call.Call.Value.(*ssa.Builtin); ok && builtin.Name() == "len" {
			return placeOf(call.Call.Args[0]).plus(" len")
		}
	}
	return placeOf(v)
}

// worthRemembering returns the questions whose answers can matter later: those
// asked twice, or about a value that flows on. Remembering every answer would
// double the number of paths at each if statement.
func worthRemembering(fn *ssa.Function) map[place]bool {
	asked, worth := map[place]bool{}, map[place]bool{}
	for instr := range instructions(fn) {
		switch instr := instr.(type) {
		case *ssa.If:
			subject, _ := question(instr.Cond)
			worth[subject] = worth[subject] || asked[subject]
			asked[subject] = true
		case *ssa.Phi:
			if basic, ok := instr.Type().(*types.Basic); isError(instr.Type()) || ok && basic.Kind() == types.Bool {
				for _, edge := range instr.Edges {
					subject, _ := question(edge)
					worth[subject] = true
				}
			}
		}
	}
	return worth
}
