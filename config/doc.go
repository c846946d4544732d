// Package config changes a gate's policy without a deploy: from a YAML file
// that is reloaded live, from the environment, by phases for traffic that is
// known in advance, and by overrides that expire.
//
// The layers combine field by field, each over the ones before it:
//
//  1. The base is the program's [poolgate.Config], with the file and then the
//     environment written over it. Later the latest change of a field wins,
//     whether it comes from a new version of the file or from the program's own
//     Update, Resize or Pause. A new version touches only the fields in which
//     it differs from the last.
//  2. A version on trial, until it is adopted or its time is up.
//  3. The current phase.
//  4. Overrides, the newest last.
//
// Layers 2 to 4 hide the base and never alter it, so a change made beneath one
// shows as soon as that layer ends. A fleet's share then caps the pool size that
// results, and the gate's adaptive limit stays at or below that.
package config
