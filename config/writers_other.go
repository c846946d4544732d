//go:build !linux

package config

// writers sees no writer: only Linux says when a file is closed.
type writers struct{}

func newWriters(string) writers { return writers{} }
func (writers) active() bool    { return false }
func (writers) close()          {}
