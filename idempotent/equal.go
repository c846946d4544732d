package idempotent

import (
	"bytes"
	"database/sql/driver"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"time"
	"unicode/utf8"
)

var errChanged = errors.New("it does not come back equal from JSON; want a name of its own for each field, " +
	"and an UnmarshalJSON that restores all that a MarshalJSON is given")

// checkEqual names a part of value that differs in back, which is what JSON made of it.
func checkEqual[R any](value, back *R) error {
	return comparison{}.check(reflect.ValueOf(value).Elem(), reflect.ValueOf(back).Elem())
}

// comparison is reflect.DeepEqual, less the differences that lose nothing, such
// as that between a nil slice and an empty one. All its values are addressable.
type comparison struct {
	// visited is set within a type that encodes itself. Its unexported fields are
	// compared too, and may hold cycles, which package json would have rejected.
	visited map[visit]bool
}

type visit struct {
	of          reflect.Type
	value, back uintptr
}

func (c comparison) check(v, back reflect.Value) error {
	if implements[json.Marshaler](v) || implements[encoding.TextMarshaler](v) {
		if equal, known := equalByMethod(v, back); known {
			return changedUnless(equal)
		}
		if c.visited == nil {
			c.visited = map[visit]bool{}
		}
	}
	switch v.Kind() {
	case reflect.Struct:
		return c.checkFields(v, back)
	case reflect.Interface:
		return c.checkInterface(v, back)
	case reflect.Pointer:
		if v.IsNil() || back.IsNil() {
			return changedUnless(v.IsNil() == back.IsNil())
		}
		if c.seen(v, back) {
			return nil
		}
		return c.check(v.Elem(), back.Elem())
	case reflect.Slice, reflect.Array:
		return c.checkList(v, back)
	case reflect.Map:
		return c.checkMap(v, back)
	case reflect.Func:
		return changedUnless(v.Pointer() == back.Pointer())
	case reflect.String:
		if !v.Equal(back) && !utf8.ValidString(v.String()) {
			return errors.New("it is not UTF-8; want text, or a []byte")
		}
	default:
	}
	return changedUnless(v.Equal(back))
}

func changedUnless(equal bool) error {
	if !equal {
		return errChanged
	}
	return nil
}

// seen reports whether two pointers or maps need no comparing, and notes them.
func (c comparison) seen(v, back reflect.Value) bool {
	if c.visited == nil {
		return false
	}
	this := visit{v.Type(), v.Pointer(), back.Pointer()}
	seen := c.visited[this]
	c.visited[this] = true
	return seen || this.value == this.back
}

// equalByMethod asks a type that has several forms of one value, as time.Time and
// big.Rat do. A method of an embedded field takes another type, and does not count.
func equalByMethod(v, back reflect.Value) (equal, known bool) {
	if t := reflect.TypeFor[time.Time](); v.CanConvert(t) { // such as a type that only sets the format
		v, back = addressable(v.Convert(t)), addressable(back.Convert(t))
	}
	for _, other := range []reflect.Value{back, back.Addr()} {
		if m := method(v, "Equal", other.Type(), reflect.TypeFor[bool]()); m.IsValid() {
			return m.Call([]reflect.Value{other})[0].Bool(), true
		}
		if m := method(v, "Cmp", other.Type(), reflect.TypeFor[int]()); m.IsValid() {
			return m.Call([]reflect.Value{other})[0].Int() == 0, true
		}
	}
	// The numbers of pgx have no such method, but send the server all that they hold.
	if strings.HasPrefix(v.Type().PkgPath(), "github.com/jackc/") && implements[driver.Valuer](v) {
		sent, err := as[driver.Valuer](v).Value()
		again, errAgain := as[driver.Valuer](back).Value()
		if err == nil && errAgain == nil && reflect.DeepEqual(sent, again) {
			return true, true
		}
	}
	return false, false
}

func method(v reflect.Value, name string, in, out reflect.Type) reflect.Value {
	m := v.Addr().MethodByName(name)
	if !m.IsValid() || m.Type().NumIn() != 1 || m.Type().In(0) != in || m.Type().NumOut() != 1 || m.Type().Out(0) != out {
		return reflect.Value{}
	}
	return m
}

func (c comparison) checkFields(v, back reflect.Value) error {
	for i := range v.NumField() {
		field := v.Type().Field(i)
		if field.Tag.Get("json") == "-" || field.Name == "_" || field.Type.Size() == 0 {
			continue
		}
		// This is an error even while the field is zero, so that it shows at the first call.
		promotes := field.Anonymous && reflect.Indirect(v.Field(i)).Kind() == reflect.Struct
		if !field.IsExported() && !promotes && c.visited == nil {
			return fmt.Errorf(`field %s of %v is unexported; export it, or tag it json:"-"`, field.Name, v.Type())
		}
		if err := c.check(exposed(v.Field(i)), exposed(back.Field(i))); err != nil {
			return fmt.Errorf("%s: %w", field.Name, err)
		}
	}
	return nil
}

// checkInterface allows that an interface comes back with JSON's own types, such
// as a map for a struct, if its JSON has all that it held.
func (c comparison) checkInterface(v, back reflect.Value) error {
	if v.IsNil() {
		return changedUnless(back.IsNil())
	}
	held := addressable(v.Elem())
	if !back.IsNil() && back.Elem().Type() == held.Type() {
		return c.check(held, addressable(back.Elem()))
	}
	text, err := json.Marshal(v.Interface())
	if err != nil {
		return err
	}
	var generic any
	typed := reflect.New(held.Type())
	if decodeInto(text, &generic) != nil || decodeInto(text, typed.Interface()) != nil || !reflect.DeepEqual(generic, back.Interface()) {
		return errChanged
	}
	return c.check(held, typed.Elem())
}

func (c comparison) checkList(v, back reflect.Value) error {
	if v.Type().Elem() == reflect.TypeFor[byte]() {
		return changedUnless(bytes.Equal(v.Bytes(), back.Bytes()) || c.visited != nil && sameJSON(v.Bytes(), back.Bytes()))
	}
	if v.Len() != back.Len() {
		return errChanged
	}
	for i := range v.Len() {
		if err := c.check(v.Index(i), back.Index(i)); err != nil {
			return err
		}
	}
	return nil
}

// sameJSON is for json.RawMessage and its like, whose spacing and escapes change.
func sameJSON(a, b json.RawMessage) bool {
	a, errA := json.Marshal(a)
	b, errB := json.Marshal(b)
	return errA == nil && errB == nil && bytes.Equal(a, b)
}

func (c comparison) checkMap(v, back reflect.Value) error {
	if v.Len() != back.Len() {
		return errChanged
	}
	if c.seen(v, back) {
		return nil
	}
	type entry struct{ key, value reflect.Value }
	entries := make(map[any]entry, back.Len())
	for key, value := range back.Seq2() {
		entries[nameOf(key)] = entry{key, value}
	}
	for key, value := range v.Seq2() {
		same, found := entries[nameOf(key)]
		if !found {
			same.key = reflect.Zero(key.Type()) // check says what is wrong with key
		}
		if err := c.check(addressable(key), addressable(same.key)); err != nil {
			return err
		}
		if !found {
			return errChanged
		}
		if err := c.check(addressable(value), addressable(same.value)); err != nil {
			return err
		}
	}
	return nil
}

// nameOf returns what a map's key has in common with its copy. Two equal times
// need not be ==.
func nameOf(key reflect.Value) any {
	if m, ok := reflect.TypeAssert[encoding.TextMarshaler](key); ok && !key.IsZero() {
		if text, err := m.MarshalText(); err == nil {
			return string(text)
		}
	}
	return key.Interface()
}

// exposed lets the methods of an unexported field be called.
func exposed(field reflect.Value) reflect.Value {
	return reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Elem()
}

func addressable(v reflect.Value) reflect.Value {
	copied := reflect.New(v.Type()).Elem()
	copied.Set(v)
	return copied
}

// implements reports whether v or its address has the methods of I. For a pointer
// it is false: what that points to is asked in its turn.
func implements[I any](v reflect.Value) bool {
	return v.Addr().Type().Implements(reflect.TypeFor[I]())
}

func as[I any](v reflect.Value) I {
	i, _ := reflect.TypeAssert[I](v.Addr())
	return i
}
