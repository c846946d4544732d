package idempotent

import (
	"fmt"

	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/write/schema"
)

type statements struct{ claim, read, store, renew, purge string }

func newStatements(t schema.Table, f *dialect.Flavor) *statements {
	const thisKey = " WHERE scope = ? AND request_key = ?"
	return &statements{
		// It affects one row exactly if the key is new. Either way it waits for
		// another transaction that has the key, and then holds the row's lock.
		claim: t.SQL(f, `INSERT INTO poolgate_idempotency (scope, request_key, created_at, expires_at)
			VALUES (?, ?, {now}, {after}) {relock scope, request_key}`),
		// FOR UPDATE reads the latest row where MySQL would show an old snapshot.
		read:  t.SQL(f, "SELECT format, fingerprint, result, expires_at <= {now} FROM poolgate_idempotency"+thisKey+" FOR UPDATE"),
		store: t.SQL(f, "UPDATE poolgate_idempotency SET format = 1, fingerprint = ?, result = ?"+thisKey),
		renew: t.SQL(f, "UPDATE poolgate_idempotency SET result = NULL, created_at = {now}, expires_at = {after}"+thisKey),
		purge: t.SQL(f, fmt.Sprintf(f.DeleteSome, "poolgate_idempotency", "expires_at <= {now} ORDER BY expires_at", purgeBatch)),
	}
}
