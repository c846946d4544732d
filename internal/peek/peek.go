// Package peek reads the few unexported fields for which database/sql and its
// drivers have no accessor. Every function checks names and types, and reports
// nothing if they are not as expected. Its tests pin the layouts.
package peek

import (
	"database/sql"
	"database/sql/driver"
	"net"
	"reflect"
	"sync"
	"time"
)

// The socket of pgx's stdlib is three structs down; the rest allows for
// instrumenting wrappers.
const maxDepth = 6

// Conn returns the socket inside a driver's connection, or nil, and the import
// paths of the types on the way to it, outermost first. The connection must
// not be in use.
func Conn(c driver.Conn) (socket net.Conn, packages []string) {
	socket, _, packages = search(reflect.ValueOf(c), maxDepth)
	return socket, packages
}

// PID returns the backend's pid, which PostgreSQL's drivers keep beside the
// socket, or 0. The connection must not be in use.
func PID(c driver.Conn) uint64 {
	if socket, owner, _ := search(reflect.ValueOf(c), maxDepth); socket != nil {
		switch pid := owner.FieldByName("pid"); {
		case pid.CanUint():
			return pid.Uint()
		case pid.CanInt():
			return uint64(uint32(pid.Int()))
		}
	}
	return 0
}

// SecretKey returns the key of PostgreSQL's cancel requests, or nil. The
// connection must not be in use.
func SecretKey(c driver.Conn) []byte {
	if socket, owner, _ := search(reflect.ValueOf(c), maxDepth); socket != nil {
		if key, ok := field[[]byte](owner.FieldByName("secretKey")); ok {
			return *key
		}
	}
	return nil
}

func search(v reflect.Value, depth int) (_ net.Conn, owner reflect.Value, _ []string) {
	for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	if v.Kind() != reflect.Struct || depth == 0 {
		return nil, v, nil
	}
	if !v.CanAddr() {
		copied := reflect.New(v.Type()).Elem()
		copied.Set(v)
		v = copied
	}
	own := []string{v.Type().PkgPath()}
	for i := range v.NumField() {
		if socket, ok := field[net.Conn](v.Field(i)); ok && *socket != nil {
			return *socket, v, own
		}
	}
	for i := range v.NumField() {
		if f := v.Field(i); isConn(f.Type()) {
			socket, owner, inner := search(reflect.NewAt(f.Type(), f.Addr().UnsafePointer()).Elem(), depth-1)
			if own = append(own, inner...); socket != nil {
				return socket, owner, own
			}
		}
	}
	return nil, v, own
}

// isConn keeps the search to what one connection owns: a connector or a config
// is shared with other goroutines.
func isConn(t reflect.Type) bool {
	if t.Implements(reflect.TypeFor[driver.Conn]()) {
		return true
	}
	return t.Kind() == reflect.Pointer && (t.Elem().Name() == "Conn" || t.Elem().Name() == "PgConn")
}

func field[T any](f reflect.Value) (*T, bool) {
	if !f.IsValid() || f.Type() != reflect.TypeFor[T]() {
		return nil, false
	}
	return (*T)(f.Addr().UnsafePointer()), true
}

// Lifetimes returns what SetConnMaxLifetime and SetConnMaxIdleTime were last given.
func Lifetimes(db *sql.DB) (lifetime, idleTime time.Duration) {
	v := reflect.ValueOf(db).Elem()
	mu, okMu := field[sync.Mutex](v.FieldByName("mu"))
	life, okLife := field[time.Duration](v.FieldByName("maxLifetime"))
	idle, okIdle := field[time.Duration](v.FieldByName("maxIdleTime"))
	if !okMu || !okLife || !okIdle {
		return 0, 0
	}
	mu.Lock()
	defer mu.Unlock()
	return *life, *idle
}
