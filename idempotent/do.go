package idempotent

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/tags"
	"github.com/poolgate/poolgate/internal/write/schema"
	"github.com/poolgate/poolgate/internal/write/txn"
)

var (
	// ErrKeyReused means that the key is stored with another payload.
	ErrKeyReused = errors.New("idempotent: the key was used with another payload")
	// ErrInvalidKey means that a field of a [Request] is empty, or that its key or
	// scope is too long or not text. Nothing was sent.
	ErrInvalidKey = errors.New("idempotent: invalid key")

	// errReplay rolls back a transaction that only read a result, which saves a
	// commit whose outcome could be lost.
	errReplay = errors.New("idempotent: replayed")
)

// Request identifies one write. No field may be empty.
type Request struct {
	// Key is chosen by the client, and the same in each repeat. It is 1 to 255
	// bytes of text, compared exactly.
	Key string
	// Scope keeps the keys of different callers apart, so that none gets another's
	// result. Set it to the authenticated account, or to a constant if only your
	// own code makes keys. It is 1 to 255 bytes of text.
	Scope string
	// Payload is what is asked for, such as the request's path and body. A repeat
	// must have the same bytes. Only their hash is stored.
	Payload []byte
}

// Do runs fn in a transaction as [retry.DB.Tx] does, unless the request's key
// is stored: then it returns the stored result, and replayed is true. A repeat
// that comes while the first is running waits for it.
//
// The result is stored as JSON, up to 4 MiB. The first caller too gets it back
// through JSON, so that all get the same. A result that does not come back equal
// is an error, and nothing is written. Fields tagged `json:"-"` are not compared.
//
// An error is not stored: it rolls the transaction back and leaves the key free.
// To remember a declined payment, return it as a result.
//
// If the answer to COMMIT is lost, Do looks the key up and returns the stored
// result as a replay; fn runs again only once it is certain that nothing was
// committed. If it cannot find out, the error is [retry.ErrOutcomeUnknown], and
// calling Do again is safe.
func Do[T, R any](ctx context.Context, s *Store[T], req Request, fn func(ctx context.Context, tx T) (R, error)) (result R, replayed bool, err error) {
	if err := req.check(); err != nil {
		return result, false, err
	}
	fingerprint := sha256.Sum256(req.Payload)

	// Repeats wait in the gate, not on the row's lock with a connection each.
	keyed := tags.From(ctx).KeyLimit < 1
	if keyed {
		ctx = poolgate.WithKey(ctx, s.gateKey+req.Scope+"\x00"+req.Key, 1)
	}
	err = s.db.Tx(ctx, func(ctx context.Context, tx txn.Open[T]) error {
		q := tx.Querier()
		f, err := s.db.Driver().Flavor(ctx, q)
		if err != nil {
			return err
		}
		var stored []byte
		if err := tx.Claim(ctx, func(ctx context.Context) (err error) {
			stored, err = s.claim(ctx, q, s.statements[f], req, fingerprint[:])
			return s.table.Explain(err)
		}); err != nil {
			return err
		}
		if stored != nil {
			if result, err = decode[R](stored); err != nil {
				return fmt.Errorf("idempotent: the write is done, but its stored result cannot be read: %w", err)
			}
			replayed = true
			return errReplay
		}

		if keyed {
			ctx = poolgate.WithKey(ctx, "", 0) // or fn would wait for itself on another pool of the gate
		}
		value, err := fn(ctx, tx.Native())
		if err != nil {
			return err
		}
		if stored, result, err = roundTrip(value); err != nil {
			return fmt.Errorf("idempotent: cannot store the result: %w", err)
		}
		_, err = q.Exec(ctx, s.statements[f].store, fingerprint[:], stored, req.Scope, req.Key)
		return err
	})
	// The error alone cannot tell: a transaction that was lost while a nested Do
	// replayed has errReplay for its cause too.
	if err != nil && !replayed {
		var none R
		return none, false, err
	}
	return result, replayed, nil
}

func (r Request) check() error {
	switch {
	case r.Key == "":
		return fmt.Errorf("%w: Request.Key is empty", ErrInvalidKey)
	case r.Scope == "":
		return fmt.Errorf("%w: Request.Scope is empty; want the caller's account, so that nobody gets another's result", ErrInvalidKey)
	case len(r.Payload) == 0:
		return fmt.Errorf("%w: Request.Payload is empty; want what is asked for, so that a key which is reused for something else is noticed", ErrInvalidKey)
	}
	if err := errors.Join(schema.CheckText("Request.Key", r.Key), schema.CheckText("Request.Scope", r.Scope)); err != nil {
		return fmt.Errorf("%w: %w", ErrInvalidKey, err)
	}
	return nil
}

// claim locks the key's row. It returns the stored result, or nil if the write
// is this transaction's to make.
func (s *Store[T]) claim(ctx context.Context, q txn.Querier, st *statements, req Request, fingerprint []byte) ([]byte, error) {
	ttl := s.ttl.Microseconds()
	if n, err := q.Exec(ctx, st.claim, req.Scope, req.Key, ttl); err != nil || n == 1 {
		return nil, err
	}
	var (
		format        int
		first, result []byte
		expired       bool
	)
	err := q.Query(ctx, txn.ScanInto(&format, &first, &result, &expired), st.read, req.Scope, req.Key)
	switch {
	case err != nil:
		return nil, err
	case expired:
		_, err := q.Exec(ctx, st.renew, ttl, req.Scope, req.Key)
		return nil, err
	case format != 1:
		return nil, fmt.Errorf("idempotent: the key is stored in format %d, which needs a later release", format)
	case len(result) == 0:
		return nil, errors.New("idempotent: the key has no result: Do was called within itself, or its function committed")
	case !bytes.Equal(first, fingerprint):
		return nil, ErrKeyReused
	}
	return result, nil
}
