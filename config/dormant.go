package config

import (
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/poolgate/poolgate"
)

// markDormant says of each override, oldest first, why it does nothing to a gate whose config is cfg.
func markDormant(overrides []ActiveOverride, cfg poolgate.Config) {
	for i := range overrides {
		a := &overrides[i]
		switch {
		case slices.ContainsFunc(overrides[i+1:], func(newer ActiveOverride) bool { return newer.setting() == a.setting() }):
			a.Dormant = "a newer override replaces it"
		case !a.actsIn(cfg.Mode):
			a.Dormant = fmt.Sprintf("the mode is %s", cfg.Mode)
		case !a.isPartOf(cfg):
			a.Dormant = "it does not fit the config"
		}
	}
}

// setting is equal for overrides that set the same thing.
func (o Override) setting() [2]string {
	if o.Kind == ForceBreaker || o.Kind == SetMode { // their target is a value
		return [2]string{string(o.Kind)}
	}
	return [2]string{string(o.Kind), o.Target}
}

func (o Override) actsIn(mode poolgate.Mode) bool {
	return mode == poolgate.Enforce || o.Kind == Resize || o.Kind == SetMode
}

// isPartOf reports whether o would leave cfg as it is.
func (o Override) isPartOf(cfg poolgate.Config) bool {
	// Copying every rule of a large config would be slow.
	class := poolgate.Class(o.Target)
	cfg.Classes = map[poolgate.Class]poolgate.ClassConfig{class: cfg.Classes[class]}
	cfg.Operations = map[string]poolgate.OperationConfig{o.Target: cfg.Operations[o.Target]}
	cfg.OnWait = nil // functions never compare as equal
	after := cfg
	after.Classes, after.Operations = maps.Clone(cfg.Classes), maps.Clone(cfg.Operations)
	o.writeTo(&after)
	return reflect.DeepEqual(after, cfg)
}
