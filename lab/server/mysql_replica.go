package server

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
)

const readOnlyFlag = "--read-only"

// StartReplica starts a replica with m's data, users and settings, and waits
// until it has caught up. m must have been started with the setting "log_bin".
// The replica has read_only on, which does not hold back a superuser. The
// caller must Close it.
func (m *MariaDB) StartReplica(ctx context.Context) (*MariaDB, error) {
	if m.settings["log_bin"] == "" {
		return nil, errors.New(`a replica needs a primary that was started with the setting "log_bin"`)
	}
	settings := maps.Clone(m.settings)
	delete(settings, "server_id")
	r, err := startMySQL(ctx, m.product, m.Password, settings, readOnlyFlag)
	if err != nil {
		return nil, err
	}
	if err := r.Follow(ctx, m.Addr); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	if err := r.CatchUp(ctx, m); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// Follow makes a replica follow the server at addr, from where it has got to.
func (m *MariaDB) Follow(ctx context.Context, addr string) error {
	host, port, err := net.SplitHostPort(addr)
	if err != nil {
		return err
	}
	return m.exec(ctx, "stop replica", fmt.Sprintf(m.product.follow, host, port, User, m.Password), "start replica")
}

// CatchUp waits until a replica has applied all that primary has committed.
func (m *MariaDB) CatchUp(ctx context.Context, primary *MariaDB) error {
	var gtids, late string
	if err := primary.query(ctx, &gtids, m.product.committed); err != nil {
		return err
	}
	if err := m.query(ctx, &late, m.product.applied, gtids, int(patience.Seconds())); err != nil {
		return err
	}
	if late != "0" {
		return fmt.Errorf("the replica did not reach %s:\n%s", gtids, m.logTail())
	}
	return nil
}

// Promote makes a replica a primary that takes writes. What it has not applied
// yet is lost.
func (m *MariaDB) Promote(ctx context.Context) error {
	m.mu.Lock()
	m.argv = slices.DeleteFunc(m.argv, func(flag string) bool { return flag == readOnlyFlag })
	m.mu.Unlock()
	return m.exec(ctx, "stop replica", "reset replica all", "set global read_only = OFF")
}

func (m *MariaDB) exec(ctx context.Context, statements ...string) error {
	return withMySQL(m.Endpoint, func(db *sql.DB) error {
		for _, statement := range statements {
			if _, err := db.ExecContext(ctx, statement); err != nil {
				return fmt.Errorf("changing replication: %w", err)
			}
		}
		return nil
	})
}

func (m *MariaDB) query(ctx context.Context, result *string, query string, args ...any) error {
	return withMySQL(m.Endpoint, func(db *sql.DB) error { return db.QueryRowContext(ctx, query, args...).Scan(result) })
}
