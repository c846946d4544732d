package hook

// Overlay is embedded in poolgate.Gate as Handle is. It is generic because this
// package cannot name poolgate.Config.
type Overlay[Config any] struct{ set func(func(*Config)) bool }

// NewOverlay returns an Overlay that leads to set.
func NewOverlay[Config any](set func(func(*Config)) bool) Overlay[Config] {
	return Overlay[Config]{set}
}

func (o Overlay[Config]) setOverlay(lay func(*Config)) bool { return o.set(lay) }

// SetOverlay has a *poolgate.Gate pass its config through lay, now and at each
// later change, to get the policy in force. Gate.Update goes on changing the
// config beneath. lay must leave a valid config and must not call the gate. Nil
// removes the overlay. The result is false if there is one already.
func SetOverlay[Config any](g interface{ setOverlay(func(*Config)) bool }, lay func(*Config)) bool {
	return g.setOverlay(lay)
}
