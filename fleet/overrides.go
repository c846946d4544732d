package fleet

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/poolgate/poolgate/config"
)

// overrides is what a member has read of the published overrides.
type overrides struct {
	// mu is held across a read, so that an older one cannot replace a newer.
	mu     sync.Mutex
	read   bool
	digest string
	known  map[string]config.Override // by the record's value
}

func (h *gateHost) follow(ctx context.Context, digest string) error {
	// A read that is under way will do, and the round must not wait for it.
	if h.node.cfg.Manager == nil || !h.override.mu.TryLock() {
		return nil
	}
	defer h.override.mu.Unlock()
	if h.override.read && h.override.digest == digest {
		return nil
	}
	return (*Member)(h).readOverridesLocked(ctx)
}

func (m *Member) readOverridesLocked(ctx context.Context) error {
	prefix := m.node.keys.overrides()
	records, err := m.node.store.List(ctx, prefix)
	if err != nil {
		return err
	}
	records = under(records, prefix)
	o, sum := &m.override, digest(records)
	if o.read && sum == o.digest {
		return nil
	}
	known := map[string]config.Override{}
	for _, r := range records {
		override, seen := o.known[r.Value]
		if !seen {
			p, ok := decode[published](r.Value)
			if !ok {
				m.log(slog.LevelWarn, "poolgate: ignored a published override that is damaged or of a later format", slog.String("key", r.Key))
				continue
			}
			override = p.Override
			// The publisher's clock may be far from ours.
			override.Expires = time.Now().Add(r.TTL)
		}
		known[r.Value] = override
	}
	o.read, o.digest, o.known = true, sum, known
	m.node.cfg.Manager.SetPublished(slices.Collect(maps.Values(known)))
	return nil
}

// managed is a Member with the methods of config.Fleet.
type managed Member

func (f *managed) Publish(ctx context.Context, o config.Override) error {
	record := Record{Key: f.node.keys.overrides() + o.ID, Value: encode(published{format, o}), TTL: max(time.Until(o.Expires), time.Millisecond)}
	return f.change(ctx, func(ctx context.Context) error { return f.node.store.Put(ctx, record) })
}

func (f *managed) Withdraw(ctx context.Context, id string) error {
	return f.change(ctx, func(ctx context.Context) error { return f.node.store.Delete(ctx, f.node.keys.overrides()+id) })
}

func (f *managed) change(ctx context.Context, write func(context.Context) error) error {
	m := (*Member)(f)
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	if err := write(ctx); err != nil {
		return err
	}
	m.override.mu.Lock()
	defer m.override.mu.Unlock()
	return m.readOverridesLocked(ctx)
}
