package config_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func (r *rig) wantDormant(want ...string) {
	r.t.Helper()
	var got []string
	for _, a := range r.Status().Overrides {
		got = append(got, a.Dormant)
	}
	Equal(r.t, "why each override is dormant", strings.Join(got, "|"), strings.Join(want, "|"))
}

func TestStatusSaysWhichOverridesDoNothing(t *testing.T) {
	const replaced, observing = "a newer override replaces it", "the mode is observe"
	withRig(t, poolgate.Config{OnWait: func(context.Context, poolgate.Wait) {}}, "", func(r *rig) {
		r.override(config.CapOperation, "export", 4, time.Hour)
		r.override(config.CapOperation, "import", 4, time.Hour)
		r.override(config.CapOperation, "export", 2, time.Minute)
		r.override(config.ForceBreaker, "open", 0, time.Hour)
		r.override(config.ForceBreaker, "closed", 0, time.Minute)
		r.wantDormant(replaced, "", "", replaced, "")
		r.wait(time.Minute)
		r.wantDormant("", "", "")

		r.override(config.Resize, "", 3, time.Hour)
		r.override(config.SetMode, "observe", 0, time.Minute)
		r.wantDormant(observing, observing, observing, "", "")
		r.wait(time.Minute)
		r.wantDormant("", "", "", "")

		r.override(config.PauseClass, "batch", 0, time.Hour)
		// That is all the classes that a config can have, so the pause cannot add batch.
		Must(r.t, r.gate.Update(func(c *poolgate.Config) {
			for i := range 64 {
				c.Classes[poolgate.Class(fmt.Sprint(i))] = poolgate.ClassConfig{}
			}
		}))
		r.wantDormant("", "", "", "", "it does not fit the config")
	})
}
