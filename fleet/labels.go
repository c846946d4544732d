package fleet

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// labelCheckTimeout leaves most of Join's time for the store.
const labelCheckTimeout = storeTimeout / 3

// labels marks a gate's sessions, so that a leader can count them on the server
// after the instance has fallen silent.
type labels struct {
	fleet string
	// off is set for good where labels are unwanted, refused or harmful.
	off  atomic.Bool
	stop func()
}

// startLabels asks the server whether labels suit it, and has the pools apply
// them unless it says no. It returns false if the gate is in another fleet.
func (m *Member) startLabels(ctx context.Context, id string, off bool) (ok bool) {
	l := &m.labels
	l.fleet = labelOf(m.name)
	l.off.Store(off)
	answered := m.checkLabels(ctx)
	l.stop, ok = conns.SetLabel(m.gate, func(d *dialect.Dialect) string {
		if l.off.Load() || d.Database == dialect.MySQL && m.multiplexed() {
			return ""
		}
		return d.FleetLabel(l.fleet, id)
	})
	if ok && !answered {
		m.tasks.Go(m.keepCheckingLabels)
	}
	return ok
}

// multiplexed reports whether the user has ruled out named locks, which are
// MySQL's labels. A config file can do that after Join.
func (m *Member) multiplexed() bool { return m.gate.Config().Conns.Multiplexed }

// useLabels runs work on the server unless labels are off, and turns them off
// if work finds a reason to.
func (m *Member) useLabels(ctx context.Context, work func(*sql.Conn, *dialect.Flavor) error) error {
	if m.labels.off.Load() {
		return nil
	}
	err := m.server.use(ctx, func(conn *sql.Conn, f *dialect.Flavor) error {
		if f == dialect.MySQLSQL && m.multiplexed() {
			return fmt.Errorf("%w: Conns.Multiplexed is set", dialect.ErrNoLabels)
		}
		return work(conn, f)
	})
	if !errors.Is(err, dialect.ErrNoLabels) {
		return err
	}
	m.labels.off.Store(true)
	m.log(slog.LevelWarn, "poolgate: the fleet cannot count connections on this server, so a silent instance's share is lent again when its lease runs out",
		slog.Any("error", err))
	return nil
}

// checkLabels reports whether the server answered.
func (m *Member) checkLabels(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, labelCheckTimeout)
	defer cancel()
	err := m.useLabels(ctx, func(conn *sql.Conn, f *dialect.Flavor) error { return f.CheckLabels(ctx, conn, m.labels.fleet) })
	return err == nil || errors.Is(err, errSetup)
}

// keepCheckingLabels runs apart from the rounds, which a database that is down
// must not delay when the store is elsewhere.
func (m *Member) keepCheckingLabels() {
	for {
		select {
		case <-m.life.Done():
			return
		case <-time.After(labelCheckTimeout):
		}
		if m.checkLabels(context.WithoutCancel(m.life)) {
			return
		}
	}
}

func (h *gateHost) census(ctx context.Context, known []string) (shown map[string]int, err error) {
	err = (*Member)(h).useLabels(ctx, func(conn *sql.Conn, f *dialect.Flavor) error {
		shown, err = f.Fleet().Census(ctx, conn, h.labels.fleet, known)
		return err
	})
	return shown, err
}
