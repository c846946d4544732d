// Package etcd keeps a fleet's records in etcd, which takes that load off the
// database and keeps the shares through its restarts and failovers.
package etcd

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/fleet"
)

// These keep a transaction within etcd's default --max-txn-ops and --max-request-bytes.
const (
	maxOps   = 128
	maxBytes = 1 << 20
)

// Store is a [fleet.Store]. It needs etcd 3.4 or later, with auto-compaction
// on, since every write leaves a revision behind.
type Store struct {
	client *clientv3.Client
	prefix string

	mu   sync.Mutex
	ends map[clientv3.LeaseID]time.Time
}

var _ fleet.Store = (*Store)(nil)

// New returns a store whose keys all begin with prefix, such as "/poolgate/".
// The caller closes the client, after the fleet's member.
func New(client *clientv3.Client, prefix string) *Store {
	return &Store{client: client, prefix: prefix, ends: map[clientv3.LeaseID]time.Time{}}
}

// Get implements [fleet.Store].
func (s *Store) Get(ctx context.Context, keys ...string) ([]fleet.Record, error) {
	var ops []clientv3.Op
	for _, key := range keys {
		ops = append(ops, clientv3.OpGet(s.prefix+key))
	}
	return s.commit(ctx, ops)
}

// List implements [fleet.Store].
func (s *Store) List(ctx context.Context, prefix string) ([]fleet.Record, error) {
	return s.commit(ctx, []clientv3.Op{clientv3.OpGet(s.prefix+prefix, clientv3.WithPrefix())})
}

// Put implements [fleet.Store]. A TTL is rounded up to whole seconds.
func (s *Store) Put(ctx context.Context, records ...fleet.Record) error {
	var ops []clientv3.Op
	for _, r := range records {
		lease := clientv3.NoLease
		if r.TTL > 0 {
			granted, err := s.client.Grant(ctx, int64((r.TTL+time.Second-1)/time.Second))
			if err != nil {
				return err
			}
			lease = granted.ID
		}
		ops = append(ops, clientv3.OpPut(s.prefix+r.Key, r.Value, clientv3.WithLease(lease)))
	}
	_, err := s.commit(ctx, ops)
	return err
}

// Swap implements [fleet.Store]. It compares values, since revisions recur in
// a cluster that was restored from a snapshot.
func (s *Store) Swap(ctx context.Context, key, old, value string) (bool, error) {
	key = s.prefix + key
	unchanged := clientv3.Compare(clientv3.Value(key), "=", old)
	if old == "" {
		unchanged = clientv3.Compare(clientv3.CreateRevision(key), "=", 0)
	}
	resp, err := s.client.Txn(ctx).If(unchanged).Then(clientv3.OpPut(key, value)).Commit()
	return err == nil && resp.Succeeded, err
}

// Delete implements [fleet.Store].
func (s *Store) Delete(ctx context.Context, keys ...string) error {
	var ops []clientv3.Op
	for _, key := range keys {
		ops = append(ops, clientv3.OpDelete(s.prefix+key))
	}
	_, err := s.commit(ctx, ops)
	return err
}

// commit runs ops in as few transactions as etcd allows, and returns what they read.
func (s *Store) commit(ctx context.Context, ops []clientv3.Op) ([]fleet.Record, error) {
	var records []fleet.Record
	for len(ops) > 0 {
		n, size := 1, len(ops[0].ValueBytes())
		for ; n < min(len(ops), maxOps) && size+len(ops[n].ValueBytes()) <= maxBytes; n++ {
			size += len(ops[n].ValueBytes())
		}
		resp, err := s.client.Txn(ctx).Then(ops[:n]...).Commit()
		if err != nil {
			return nil, err
		}
		for _, r := range resp.Responses {
			if records, err = s.appendLive(ctx, records, r.GetResponseRange().GetKvs()); err != nil {
				return nil, err
			}
		}
		ops = ops[n:]
	}
	return records, nil
}

func (s *Store) appendLive(ctx context.Context, records []fleet.Record, kvs []*mvccpb.KeyValue) ([]fleet.Record, error) {
	records = slices.Grow(records, len(kvs))
	for _, kv := range kvs {
		r := fleet.Record{Key: strings.TrimPrefix(string(kv.Key), s.prefix), Value: string(kv.Value)}
		if kv.Lease != 0 {
			var err error
			if r.TTL, err = s.timeLeft(ctx, clientv3.LeaseID(kv.Lease)); err != nil {
				return nil, err
			} else if r.TTL <= 0 {
				continue
			}
		}
		records = append(records, r)
	}
	return records, nil
}

// timeLeft asks etcd once about a lease, and then keeps its time. etcd starts
// every lease afresh when it restarts or elects a leader, which would bring an
// expired override back for instances that start later; so one that outlives
// its time is revoked.
func (s *Store) timeLeft(ctx context.Context, lease clientv3.LeaseID) (time.Duration, error) {
	s.mu.Lock()
	end, known := s.ends[lease]
	s.mu.Unlock()
	if !known {
		left, err := s.client.TimeToLive(ctx, lease)
		if err != nil {
			return 0, err
		}
		// etcd rounds down, and says -1 of a lease that is gone.
		end = time.Now().Add(time.Duration(left.TTL)*time.Second + time.Second/2)
		s.mu.Lock()
		maps.DeleteFunc(s.ends, func(_ clientv3.LeaseID, end time.Time) bool { return time.Since(end) > config.MaxDuration })
		s.ends[lease] = end
		s.mu.Unlock()
	}
	left := time.Until(end)
	if left < -time.Second {
		if _, err := s.client.Revoke(ctx, lease); err != nil && !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return 0, err
		}
	}
	return left, nil
}
