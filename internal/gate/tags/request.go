package tags

import "sync/atomic"

// Request ties together the calls that one request makes. The gate writes to
// it, and a middleware reads it to learn what happened even when the handler
// has flattened the error.
type Request struct {
	// Repeat marks a retry or a hedge, which is shed first. Set it before
	// the request is put in a context.
	Repeat bool

	leases atomic.Int32
	// Committed says that it has had an effect that a refusal would waste.
	Committed atomic.Bool
	refusal   atomic.Pointer[error]
}

// CountLease notes that the request was given a connection.
func (r *Request) CountLease() { r.leases.Add(1) }

// UncountLease takes back a lease on which nothing could be sent.
func (r *Request) UncountLease() { r.leases.Add(-1) }

// Leases returns how many connections the request has been given, which decides
// its place in the queue. Zero does not show that it has had no effect.
func (r *Request) Leases() int { return int(r.leases.Load()) }

// SetRefusal records the latest refusal of one of the request's calls.
func (r *Request) SetRefusal(err error) { r.refusal.Store(&err) }

// Refusal returns the latest refusal, or nil.
func (r *Request) Refusal() error {
	if err := r.refusal.Load(); err != nil {
		return *err
	}
	return nil
}
