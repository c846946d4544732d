package gate

import "sync/atomic"

// Layers keeps a gate's config as users write it: a base, which the program
// updates, under the overlay of a config manager. C is poolgate.Config, which
// this package cannot import. Each gate has one, in [Local].
type Layers[C any] struct {
	gate    *Gate
	clone   func(C) C
	compile func(C) Config
	inForce atomic.Pointer[C]

	// Guarded by the gate's updating.
	base    C
	overlay func(*C)
}

// Init gives g its first config. clone makes a deep copy with the defaults filled in.
func (l *Layers[C]) Init(g *Gate, base C, clone func(C) C, compile func(C) Config) {
	l.gate, l.base, l.clone, l.compile = g, clone(base), clone, compile
	l.applyLocked()
}

// InForce returns the base with the overlay applied. The caller must not change it.
func (l *Layers[C]) InForce() *C { return l.inForce.Load() }

// Update hands change a copy of the base, which replaces it unless change fails.
func (l *Layers[C]) Update(change func(*C) error) error {
	l.gate.updating.Lock()
	defer l.gate.updating.Unlock()
	next := l.clone(l.base)
	if err := change(&next); err != nil {
		return err
	}
	l.base = l.clone(next)
	l.applyLocked()
	return nil
}

// SetOverlay passes the base through overlay, now and at each update. overlay
// must leave a valid config and must not call the gate. Nil removes it. The
// result is false if there is one already.
func (l *Layers[C]) SetOverlay(overlay func(*C)) bool {
	l.gate.updating.Lock()
	defer l.gate.updating.Unlock()
	if overlay != nil && l.overlay != nil {
		return false
	}
	l.overlay = overlay
	l.applyLocked()
	return true
}

func (l *Layers[C]) applyLocked() {
	cfg := l.base
	if l.overlay != nil {
		cfg = l.clone(cfg)
		l.overlay(&cfg)
		cfg = l.clone(cfg)
	}
	l.inForce.Store(&cfg)
	l.gate.applyLocked(l.compile(cfg))
}
