package outbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/poolgate/poolgate/internal/write/schema"
)

// Message is something to be sent. ID, Topic and Key are each up to 255 bytes
// of text. Headers and Payload are together up to 4 MiB.
type Message struct {
	// ID is the same in every delivery, for the receiver to drop duplicates by.
	// Empty means a random one.
	ID string
	// Topic says where the message goes. Only your delivery function reads it.
	Topic string
	// Key orders messages: those with one key, whatever their topics, are
	// delivered one at a time in the order of their commits. Empty means no order.
	Key     string
	Headers map[string]string
	Payload []byte
}

// Add writes messages in tx, which may be any transaction on the outbox's
// database. If one of them is invalid, none is written.
//
// Another transaction that adds to one of the same keys waits until tx ends, as
// it would for a row. Call Add last to keep that short.
func (o *Outbox[T]) Add(ctx context.Context, tx T, messages ...Message) error {
	rows := make([]newRow, len(messages))
	for i, m := range messages {
		var err error
		if rows[i], err = encode(m); err != nil {
			return fmt.Errorf("outbox: message %d: %w", i, err)
		}
	}
	// Locks that are taken in one order cannot deadlock with each other.
	slices.SortStableFunc(rows, func(a, b newRow) int { return cmp.Compare(a.slot, b.slot) })

	s, err := o.on(ctx, o.db.Driver().Within(tx))
	if err != nil {
		return err
	}
	locked := int64(noSlot)
	for _, row := range rows {
		if err := s.insert(ctx, row, row.slot != locked); err != nil {
			return o.table.Explain(err)
		}
		locked = row.slot
	}
	o.db.AfterCommit(ctx, &o.wake)
	return nil
}

type newRow struct {
	id, topic        string
	key              sql.NullString
	slot             int64
	headers, payload []byte
}

const noSlot = -1

func encode(m Message) (newRow, error) {
	if err := errors.Join(schema.CheckText("ID", m.ID), schema.CheckText("Topic", m.Topic), schema.CheckText("Key", m.Key)); err != nil {
		return newRow{}, err
	}
	row := newRow{id: m.ID, topic: m.Topic, slot: noSlot, payload: m.Payload}
	if row.id == "" {
		row.id = rand.Text()
	}
	if row.payload == nil {
		row.payload = []byte{}
	}
	if m.Key != "" {
		row.key, row.slot = sql.NullString{String: m.Key, Valid: true}, slotOf(m.Key)
	}
	for name, value := range m.Headers {
		if !utf8.ValidString(name) || !utf8.ValidString(value) {
			return newRow{}, fmt.Errorf("header %q is not UTF-8", name)
		}
	}
	if len(m.Headers) > 0 {
		var err error
		if row.headers, err = json.Marshal(m.Headers); err != nil {
			return newRow{}, err
		}
	}
	if size := len(row.headers) + len(row.payload); size > schema.MaxValue {
		return newRow{}, fmt.Errorf("its headers and payload are %d bytes; want at most %d", size, schema.MaxValue)
	}
	return row, nil
}

// slotOf returns the first 20 bits of the key's SHA-256. That bounds the table
// of slots and makes it rare for two keys to wait for each other. Writers of
// every release must agree on it.
func slotOf(key string) int64 {
	sum := sha256.Sum256([]byte(key))
	return int64(binary.BigEndian.Uint32(sum[:]) >> 12)
}

// insert writes a row, after taking the lock on its slot if asked to.
func (s store) insert(ctx context.Context, row newRow, lock bool) error {
	args := []any{row.slot, row.id, row.topic, row.key, row.headers, row.payload}
	if lock && s.flavor.WritableCTE {
		_, err := s.Exec(ctx, s.sql.lockAndInsert, args...)
		return err
	}
	if lock {
		if err := s.exec(ctx, s.sql.lock, nil, row.slot); err != nil {
			return err
		}
	}
	_, err := s.Exec(ctx, s.sql.insert, args[1:]...)
	return err
}
