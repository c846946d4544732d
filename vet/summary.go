package vet

import (
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// use is what a function does with a resource that it is passed.
type use uint8

const (
	takes   use = iota // may end it, or keep it
	borrows            // does neither
	passes             // returns it, and does nothing else
	drains             // reads rows to their end unless it returns an error
)

// summary is what callers need to know about a function. It is a fact, so
// that helpers in other packages are understood.
type summary struct {
	Params     []use // by parameter, the receiver first; nil if none is a resource
	HasResults bool  // a result is of a resource's type
	Opens      bool  // that result is newly opened, and the caller's to end

	Module  string
	Wait    string    // the first network call or sleep
	Pools   []poolUse // the pools that it takes a connection from
	TakesTx bool      // Wait and Pools assume that its transaction is not nil
}

// poolUse locates a pool from a function's parameter, or from a global.
type poolUse struct {
	Param  int
	Global string
	Path   string
}

func (*summary) AFact() {}

func (s *summary) matters() bool {
	return s.Params != nil || s.HasResults || s.Wait != "" || s.Pools != nil
}

// summaryOf returns what is known about fn, or nil.
func (c *checker) summaryOf(fn *ssa.Function) *summary {
	if fn == nil {
		return nil
	}
	if fn.Blocks != nil && fn.Syntax() != nil {
		return c.summarize(fn)
	}
	// A synthetic wrapper's parameters need not be those of its object.
	if obj, ok := fn.Object().(*types.Func); ok && fn.Blocks == nil {
		if s := new(summary); c.pass.ImportObjectFact(obj.Origin(), s) {
			return s
		}
	}
	return nil
}

func (c *checker) summarize(fn *ssa.Function) *summary {
	if s, ok := c.summaries[fn]; ok {
		return s
	}
	c.summaries[fn] = &summary{HasResults: true} // a recursive call takes all and opens nothing
	s := &summary{Module: c.module(), TakesTx: len(txParams(fn)) > 0}
	for i, p := range fn.Params {
		if k := kindOf(p.Type()); k != nil {
			if s.Params == nil {
				s.Params = make([]use, len(fn.Params))
			}
			s.Params[i] = c.useOf(p, k)
		}
	}
	if k := resultKind(fn.Signature); k != nil {
		s.HasResults = true
		s.Opens = slices.ContainsFunc(c.acquisitions(fn), func(res resource) bool {
			return res.kind == k && (&walk{checker: c, resource: res}).run().returned
		})
	}
	c.addEffects(fn, s)
	c.summaries[fn] = s
	return s
}

func (c *checker) module() string {
	if c.pass.Module == nil {
		return ""
	}
	return c.pass.Module.Path
}

func (c *checker) useOf(p *ssa.Parameter, k *kind) use {
	w := (&walk{checker: c, resource: resource{kind: k, fn: p.Parent(), given: p}}).run()
	switch {
	case w.returned && !w.ended && !w.drained && p.Parent().Signature.Results().Len() == 1 && resultKind(p.Parent().Signature) == k:
		return passes
	case w.ended || w.returned || w.leak == nil:
		return takes
	case !w.drained:
		return borrows
	case returnsError(p.Parent().Signature):
		return drains
	}
	return takes
}

func resultKind(sig *types.Signature) *kind {
	for v := range sig.Results().Variables() {
		if k := kindOf(v.Type()); k != nil {
			return k
		}
	}
	return nil
}

// addEffects records what fn does that is unwise inside a transaction.
func (c *checker) addEffects(fn *ssa.Function, s *summary) {
	txs := txParams(fn)
	reached := search(fn.Blocks[0], func(b *ssa.BasicBlock) []*ssa.BasicBlock {
		// In "if tx == nil { use the pool }" the pool is not used inside tx.
		if branch, ok := b.Instrs[len(b.Instrs)-1].(*ssa.If); ok {
			x, equal := nilTest(branch.Cond)
			if x != nil && slices.ContainsFunc(txs, func(p *ssa.Parameter) bool { return origin(x).value() == p }) {
				if equal {
					return b.Succs[1:]
				}
				return b.Succs[:1]
			}
		}
		return b.Succs
	})
	for instr := range instructions(fn) {
		if !reached[instr.Block()] {
			continue
		}
		if s.Wait == "" {
			s.Wait, _ = c.waitIn(instr)
		}
		for _, p := range c.poolsUsedBy(instr, func(v ssa.Value) bool { return kindOf(v.Type()) == txKind }) {
			u := poolUse{Param: -1, Global: p.global, Path: p.path}
			if param, ok := p.root.(*ssa.Parameter); ok {
				u.Param = slices.Index(fn.Params, param)
			}
			if (u.Param >= 0 || u.Global != "") && !slices.Contains(s.Pools, u) {
				s.Pools = append(s.Pools, u)
			}
		}
	}
}
