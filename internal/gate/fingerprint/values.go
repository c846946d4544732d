package fingerprint

import (
	"hash/maphash"
	"reflect"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// A key tends to come first, as in an INSERT, or last, as in an UPDATE. So of a
// statement's values the first two are kept, and the last ones.
const firstKept = 2

// Values collects the hashes of a statement's values. The zero value is ready.
type Values struct {
	hashes [len(sched.Marks{})]uint64
	count  int
}

func (v *Values) add(hash uint64) {
	i := v.count
	if i >= len(v.hashes) {
		i = firstKept + (i-firstKept)%(len(v.hashes)-firstKept)
	}
	v.hashes[i] = hash
	v.count++
}

func hashString(s string) uint64 { return maphash.String(seed, s[:min(len(s), longestValue)]) }

// Add takes an argument, if it could be a key. It calls none of its methods.
func (v *Values) Add(arg any) {
	switch arg := arg.(type) {
	case int64:
		v.add(maphash.Comparable(seed, arg))
	case string:
		v.add(hashString(arg))
	default:
		v.addValue(reflect.ValueOf(arg))
	}
}

func (v *Values) addValue(arg reflect.Value) {
	if arg.Kind() == reflect.Pointer {
		arg = arg.Elem()
	}
	// Types such as sql.NullInt64 and pgtype.UUID begin with their value.
	for arg.Kind() == reflect.Struct && arg.NumField() > 0 {
		arg = arg.Field(0)
	}
	switch kind := arg.Kind(); {
	case arg.CanInt():
		v.add(maphash.Comparable(seed, arg.Int()))
	case arg.CanUint():
		v.add(maphash.Comparable(seed, arg.Uint()))
	case kind == reflect.String:
		v.add(hashString(arg.String()))
	case (kind == reflect.Array || kind == reflect.Slice) && arg.Type().Elem().Kind() == reflect.Uint8 && arg.Len() <= longestValue:
		var bytes [longestValue]byte
		for i := range arg.Len() {
			bytes[i] = byte(arg.Index(i).Uint())
		}
		v.add(maphash.Bytes(seed, bytes[:arg.Len()]))
	}
}

// Mark puts the values first among the marks of st.
func (v *Values) Mark(st *sched.Statement) {
	n := min(v.count, len(v.hashes))
	copy(st.Marks[n:], st.Marks[:])
	for i, hash := range v.hashes[:n] {
		st.Marks[i] = sched.Mark(mix(hash, st.ID)) | 1
	}
}
