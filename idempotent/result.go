package idempotent

import (
	"bytes"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"unicode/utf8"

	"github.com/poolgate/poolgate/internal/schema"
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
	return stored, again, checkKept(reflect.ValueOf(&value).Elem(), reflect.ValueOf(&again).Elem())
}

// decode keeps every digit of a number that lands in an interface.
func decode[R any](stored []byte) (value R, err error) {
	decoder := json.NewDecoder(bytes.NewReader(stored))
	decoder.UseNumber()
	err = decoder.Decode(&value)
	return value, err
}

var errDropped = errors.New("it does not come back from JSON; want a name of its own for each field")

// checkKept names a part of v that JSON drops or changes without a word. back is
// what v came back as, or invalid where that has another shape.
func checkKept(v, back reflect.Value) error {
	if !v.IsValid() || implements[json.Marshaler](v) || implements[encoding.TextMarshaler](v) {
		return nil
	}
	if implements[json.Unmarshaler](v) || implements[encoding.TextUnmarshaler](v) {
		back = reflect.Value{} // it may tidy what it reads
	}
	switch v.Kind() {
	case reflect.Interface:
		if !v.IsNil() && back.IsValid() && back.IsNil() && !v.Elem().IsZero() {
			return errDropped
		}
		return checkKept(v.Elem(), reflect.Value{})
	case reflect.Pointer:
		if !back.IsValid() || v.IsNil() {
			return checkKept(v.Elem(), reflect.Value{})
		}
		if back.IsNil() && !v.Elem().IsZero() {
			return errDropped
		}
		return checkKept(v.Elem(), back.Elem())
	case reflect.Struct:
		return checkFields(v, back)
	case reflect.Slice, reflect.Array, reflect.Map:
		return checkElements(v, back)
	case reflect.String:
		if !utf8.ValidString(v.String()) {
			return errors.New("it is not UTF-8; want text, or a []byte")
		}
	default:
	}
	if back.IsValid() && !v.IsZero() && back.IsZero() {
		return errDropped
	}
	return nil
}

func checkFields(v, back reflect.Value) error {
	for i := range v.NumField() {
		field := v.Type().Field(i)
		if field.Tag.Get("json") == "-" || field.Name == "_" || field.Type.Size() == 0 {
			continue
		}
		promotes := field.Anonymous && (field.Type.Kind() == reflect.Struct || reflect.Indirect(v.Field(i)).Kind() == reflect.Struct)
		if !field.IsExported() && !promotes {
			return fmt.Errorf(`field %s of %v is unexported; export it, or tag it json:"-"`, field.Name, v.Type())
		}
		var same reflect.Value
		if back.IsValid() {
			same = back.Field(i)
		}
		if err := checkKept(v.Field(i), same); err != nil {
			return fmt.Errorf("%s: %w", field.Name, err)
		}
	}
	return nil
}

func checkElements(v, back reflect.Value) error {
	if back.IsValid() && back.Len() < v.Len() {
		return errDropped
	}
	if v.Kind() == reflect.Map {
		for key, value := range v.Seq2() {
			var same reflect.Value
			if back.IsValid() {
				same = back.MapIndex(key)
			}
			if err := errors.Join(checkKept(key, reflect.Value{}), checkKept(value, same)); err != nil {
				return err
			}
		}
		return nil
	}
	if v.Type().Elem().Kind() == reflect.Uint8 {
		return nil
	}
	for i := range v.Len() {
		var same reflect.Value
		if back.IsValid() {
			same = back.Index(i)
		}
		if err := checkKept(v.Index(i), same); err != nil {
			return err
		}
	}
	return nil
}

// implements reports whether package json would find the methods of I on v.
func implements[I any](v reflect.Value) bool {
	if v.CanAddr() && v.Kind() != reflect.Pointer && v.Kind() != reflect.Interface {
		v = v.Addr()
	}
	return v.Type().Implements(reflect.TypeFor[I]())
}
