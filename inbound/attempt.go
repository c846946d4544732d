package inbound

import (
	"hash/maphash"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	classHeader = "Poolgate-Class"
	keyHeader   = "Idempotency-Key"
)

type attempt int

const (
	original attempt = iota
	retry
	hedge
	attemptKinds
)

// attemptHeaders count a client's attempts. Some call the first 0, and some 1.
var attemptHeaders = [...]struct {
	name     string
	field    string // where the header is a list of fields
	original int
}{
	{name: "X-Retry-Count"},
	{name: "X-Stainless-Retry-Count"},
	{name: "Grpc-Previous-Rpc-Attempts"},
	{name: "X-Envoy-Attempt-Count", original: 1},
	{name: "Amz-Sdk-Request", field: "attempt=", original: 1},
}

func declaredAttempt(r *Request) attempt {
	for _, h := range &attemptHeaders {
		value := r.header(h.name)
		if value == "" {
			continue
		}
		_, value, _ = strings.Cut(value, h.field)
		value, _, _ = strings.Cut(value, ";")
		if n, err := strconv.Atoi(value); err == nil && n > h.original {
			return retry
		}
	}
	return original
}

const (
	keySlots = 1 << 16
	// A key that comes back later than this counts as an original.
	keyRemembered = time.Minute
)

// keys remembers the hashes of recent idempotency keys in a table of fixed
// size. A key that has been pushed out passes for an original, which costs
// nothing but its place in the order of shedding.
type keys struct {
	mu    sync.Mutex
	seed  maphash.Seed
	epoch time.Time
	slots *[keySlots]keySlot
}

type keySlot struct {
	hash     uint64
	seen     uint32 // seconds since the epoch
	inFlight int32
}

type heldKey struct {
	keys *keys
	slot *keySlot
}

// begin says which kind of attempt a request with this key is, and notes the key
// as in flight until held ends.
func (k *keys) begin(held *heldKey, tenant, operation, key string) attempt {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.slots == nil {
		k.slots, k.seed, k.epoch = new([keySlots]keySlot), maphash.MakeSeed(), time.Now()
	}
	hash := maphash.Comparable(k.seed, [...]string{tenant, operation, key})
	slot, now := &k.slots[hash%keySlots], uint32(time.Since(k.epoch)/time.Second)
	kind := original
	switch {
	case slot.hash != hash && slot.inFlight > 0:
		return original
	case slot.inFlight > 0:
		kind = hedge
	case slot.hash == hash && now-slot.seen <= uint32(keyRemembered/time.Second):
		kind = retry
	}
	*slot = keySlot{hash: hash, seen: now, inFlight: slot.inFlight + 1}
	*held = heldKey{k, slot}
	return kind
}

func (h heldKey) end() {
	if h.slot != nil {
		h.keys.mu.Lock()
		defer h.keys.mu.Unlock()
		h.slot.inFlight--
	}
}
