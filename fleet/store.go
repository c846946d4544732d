package fleet

import (
	"context"
	"time"
)

// Store is where the instances of a fleet leave records for each other. The
// default is a table in the database; contrib/etcd has another. Package
// storetest checks an implementation.
//
// Keys are printable ASCII of at most 255 bytes, and values are UTF-8 text that
// is never empty. A read sees every write that completed before it began. A
// call that fails may still take effect, even much later, and a store may lose
// its latest writes, as in a failover. Methods are safe for concurrent use and
// return once their context ends.
type Store interface {
	// Get returns those of the records that exist, in any order.
	Get(ctx context.Context, keys ...string) ([]Record, error)
	// List returns the records whose keys begin with prefix, in any order.
	List(ctx context.Context, prefix string) ([]Record, error)
	// Put writes records with distinct keys. It need not be atomic.
	Put(ctx context.Context, records ...Record) error
	// Swap writes value if the key now holds old, in one atomic step, and
	// reports whether it did. An empty old stands for no record. The value
	// differs from old, and the key is never written with a TTL.
	Swap(ctx context.Context, key, old, value string) (bool, error)
	// Delete removes those of the records that exist.
	Delete(ctx context.Context, keys ...string) error
}

// Record is one entry of a [Store].
type Record struct {
	Key, Value string
	// TTL is how long the record has left by the store's own clock, to within
	// about a second. Zero means that it stays until deleted. Only overrides
	// have one: shares are timed by the instances.
	TTL time.Duration
}
