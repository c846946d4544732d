package gate

// MoveWindow does what the window's timer does.
func (g *Gate) MoveWindow() { g.moveWindow() }
