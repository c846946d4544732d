package fallback

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate/internal/pool/dialect"
)

type wal struct{ timeline, offset int64 }

// walAt answers the position query of a PostgreSQL server.
func walAt(at *wal, standby bool) endpoint {
	return endpoint{flavor: dialect.PostgresSQL, query: func(_ context.Context, _ string, dest ...any) error {
		*dest[1].(*bool), *dest[2].(*int64), *dest[3].(*int64) = standby, at.offset, at.timeline
		return nil
	}}
}

func TestLagAcrossFailovers(t *testing.T) {
	type step struct { // one a second
		what             string
		primary, standby wal
		lag              time.Duration
		err              error
	}
	for name, steps := range map[string][]step{
		"the primary reuses positions on one timeline": {
			{"in step", wal{1, 100}, wal{1, 100}, 0, nil},
			{"the standby is read just after a write", wal{1, 100}, wal{1, 120}, 0, nil},
			{"in step again", wal{1, 120}, wal{1, 120}, 0, nil},
			{"the primary loses WAL", wal{1, 90}, wal{1, 120}, 0, errDiverged},
			{"it passes the standby", wal{1, 130}, wal{1, 120}, 0, errDiverged},
			{"the standby is rebuilt", wal{1, 140}, wal{1, 140}, 0, nil},
		},
		"the process starts after the loss": {
			{"the first probe", wal{1, 90}, wal{1, 120}, 0, errUnmeasured},
			{"the second", wal{1, 90}, wal{1, 120}, 0, errDiverged},
			{"the standby is rewound", wal{1, 90}, wal{1, 90}, 0, nil},
		},
		"the standby follows an old primary that still writes": {
			{"in step", wal{1, 100}, wal{1, 100}, 0, nil},
			{"a failover", wal{2, 110}, wal{1, 105}, 0, errFarBehind},
			{"it reaches a number that the primary had", wal{2, 130}, wal{1, 110}, 0, errFarBehind},
			{"it passes the primary", wal{2, 130}, wal{1, 140}, 0, errFarBehind},
			{"it stays ahead", wal{2, 135}, wal{1, 140}, 0, errDiverged},
			{"the primary stops at the same byte", wal{2, 140}, wal{1, 140}, 0, errDiverged},
		},
		"the standby follows, and names the new timeline late": {
			{"in step", wal{1, 100}, wal{1, 100}, 0, nil},
			{"it meets the new primary", wal{2, 110}, wal{1, 110}, 0, nil},
			{"it is a little behind", wal{2, 130}, wal{1, 120}, time.Second, nil},
			{"it passes a noted position", wal{2, 150}, wal{1, 140}, 2 * time.Second, nil},
			{"it names the timeline", wal{2, 170}, wal{2, 160}, time.Second, nil},
		},
		"a meeting is of no use after the next failover": {
			{"it meets the primary", wal{2, 110}, wal{1, 110}, 0, nil},
			{"another failover", wal{3, 130}, wal{1, 120}, 0, errFarBehind},
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var now step
				m, measured := &meter{logger: slog.Default(), primary: walAt(&now.primary, false)}, new(lag)
				m.add(walAt(&now.standby, true), measured)
				for _, now = range steps {
					time.Sleep(time.Second)
					m.samplePrimary(t.Context())
					m.measure(t.Context(), m.replicas[0])
					got := measured.latest.Load()
					if !errors.Is(got.err, now.err) || got.err == nil && time.Since(got.asOf) != now.lag {
						t.Errorf("%s: got a lag of %v, %v; want %v, %v", now.what, time.Since(got.asOf), got.err, now.lag, now.err)
					}
				}
			})
		})
	}
}
