package fallback

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate/internal/dialect"
)

// walAt answers the position query of a PostgreSQL server.
func walAt(offset *int64, standby bool) endpoint {
	return endpoint{flavor: dialect.PostgresSQL, query: func(_ context.Context, _ string, dest ...any) error {
		for _, d := range dest {
			switch d := d.(type) {
			case *bool:
				*d = standby
			case *int64:
				*d = *offset
			}
		}
		return nil
	}}
}

func TestAStandbyOnAnAbandonedTimelineIsNotFresh(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var primary, standby int64
		m, measured := &meter{logger: slog.Default(), primary: walAt(&primary, false)}, new(lag)
		m.watch(walAt(&standby, true), measured)
		for _, step := range []struct {
			what             string
			primary, standby int64
			want             error
		}{
			{"in step", 100, 100, nil},
			{"the standby is read just after a write", 100, 120, nil},
			{"in step again", 120, 120, nil},
			{"a failover loses WAL", 90, 120, errDiverged},
			{"the new primary passes the standby", 130, 120, errDiverged},
			{"the standby follows it", 140, 140, nil},
		} {
			primary, standby = step.primary, step.standby
			time.Sleep(time.Second)
			m.samplePrimary(t.Context())
			m.measure(t.Context(), m.replicas[0])
			if got := measured.latest.Load().err; !errors.Is(got, step.want) {
				t.Errorf("%s: got %v; want %v", step.what, got, step.want)
			}
		}
	})
}
