package idempotent

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/poolgate/poolgate/internal/write/schema"
)

func roundTrip[R any](value R) (stored []byte, again R, err error) {
	if stored, err = json.Marshal(&value); err != nil {
		return nil, again, err
	}
	if len(stored) > schema.MaxValue {
		return nil, again, fmt.Errorf("it is %d bytes of JSON; want at most %d", len(stored), schema.MaxValue)
	}
	if again, err = decode[R](stored); err != nil {
		return nil, again, err
	}
	return stored, again, checkEqual(&value, &again)
}

func decode[R any](stored []byte) (value R, err error) {
	err = decodeInto(stored, &value)
	return value, err
}

// decodeInto keeps every digit of a number that lands in an interface.
func decodeInto(stored []byte, pointer any) error {
	decoder := json.NewDecoder(bytes.NewReader(stored))
	decoder.UseNumber()
	return decoder.Decode(pointer)
}
