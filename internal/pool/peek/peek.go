// Package peek reads the few unexported fields for which database/sql and its
// drivers have no accessor. Every function checks names and types, and reports
// nothing if they are not as expected. Its tests fail if an upgrade moves one.
package peek

import (
	"context"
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

// Inside is what a driver's connection holds.
type Inside struct {
	// Socket is nil if none was found.
	Socket net.Conn
	// Packages has the import paths of the types on the way to it, outermost first.
	Packages []string

	owner reflect.Value // the struct that has the socket
}

// Conn looks inside a connection, which must not be in use.
func Conn(c driver.Conn) Inside { return search(reflect.ValueOf(c), maxDepth) }

func search(v reflect.Value, depth int) Inside {
	for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	if v.Kind() != reflect.Struct || depth == 0 {
		return Inside{}
	}
	if !v.CanAddr() {
		v = clone(v)
	}
	own := []string{v.Type().PkgPath()}
	if socket := socketOf(v); socket != nil {
		return Inside{*socket, own, v}
	}
	for i := range v.NumField() {
		if f := v.Field(i); isConn(f.Type()) {
			inner := search(reflect.NewAt(f.Type(), f.Addr().UnsafePointer()).Elem(), depth-1)
			if own = append(own, inner.Packages...); inner.Socket != nil {
				return Inside{inner.Socket, own, inner.owner}
			}
		}
	}
	return Inside{Packages: own}
}

func clone(v reflect.Value) reflect.Value {
	copied := reflect.New(v.Type()).Elem()
	copied.Set(v)
	return copied
}

func socketOf(v reflect.Value) *net.Conn {
	for i := range v.NumField() {
		if socket, ok := field[net.Conn](v.Field(i)); ok && *socket != nil {
			return socket
		}
	}
	return nil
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

// Field returns the address of a field of the struct that owner points to.
func Field[T, Owner any](owner *Owner, name string) (*T, bool) {
	return field[T](path(reflect.ValueOf(owner), name))
}

func (in Inside) field(name string) reflect.Value {
	if in.Socket == nil {
		return reflect.Value{}
	}
	return in.owner.FieldByName(name)
}

// as returns the driver's innermost connection, if that is a T.
func as[T any](in Inside) (t T, ok bool) {
	if in.Socket != nil {
		t, ok = in.owner.Addr().Interface().(T)
	}
	return t, ok
}

// PID returns the pid that PostgreSQL gave the session, or 0.
func (in Inside) PID() uint64 {
	pid := in.field("pid")
	if !pid.IsValid() {
		pid = in.field("processID") // lib/pq 1.10
	}
	switch {
	case pid.CanUint():
		return pid.Uint()
	case pid.CanInt():
		return uint64(uint32(pid.Int()))
	}
	return 0
}

// Server returns the address that the MySQL driver was told to dial, or "".
func (in Inside) Server() string {
	if cfg := reflect.Indirect(in.field("cfg")); cfg.Kind() == reflect.Struct {
		if addr, ok := field[string](cfg.FieldByName("Addr")); ok {
			return *addr
		}
	}
	return ""
}

// Alive returns the driver's own way to say whether the connection works, or
// nil. A wrapper may have hidden it.
func (in Inside) Alive() func() bool {
	if pg, ok := as[interface{ IsClosed() bool }](in); ok {
		return func() bool { return !pg.IsClosed() }
	}
	if validator, ok := as[driver.Validator](in); ok {
		return validator.IsValid
	}
	return nil
}

// The bits of MySQL's server status.
const mysqlInTransaction, mysqlAutocommit = 1, 2

// Uncommitted returns a function that reports whether the server would leave
// the session's next statement uncommitted, or nil.
func (in Inside) Uncommitted() func() bool {
	if pg, ok := as[interface{ TxStatus() byte }](in); ok {
		return func() bool { return pg.TxStatus() != 'I' }
	}
	if status := in.field("txnStatus"); status.Kind() == reflect.Uint8 {
		return func() bool { return status.Uint() != 'I' }
	}
	if status := in.field("status"); status.Kind() == reflect.Uint16 {
		return func() bool { return status.Uint()&(mysqlInTransaction|mysqlAutocommit) != mysqlAutocommit }
	}
	return nil
}

// Canceller returns a function that sends PostgreSQL's cancel request as the
// driver does, through its dialer and with its TLS, or nil. The function may be
// called while the connection is in use, or closed.
func (in Inside) Canceller() func(context.Context) {
	if pg, ok := as[interface{ CancelRequest(context.Context) error }](in); ok {
		return func(ctx context.Context) { _ = pg.CancelRequest(ctx) } // the caller waits for its effect
	}
	if _, ok := as[driver.Pinger](in); !ok || in.PID() == 0 {
		return nil
	}
	// lib/pq sends one only when the context of a running call ends. So a copy
	// of the connection makes such a call, on a socket that leads nowhere.
	original := clone(in.owner)
	return func(ctx context.Context) {
		twin := clone(original)
		near, far := net.Pipe()
		*socketOf(twin) = near
		call, end := context.WithCancel(context.Background())
		end()
		time.AfterFunc(twinPatience, func() { _ = far.Close() })
		_ = twin.Addr().Interface().(driver.Pinger).Ping(call) // it fails, as it must
	}
}

// twinPatience is how long the driver's watcher gets to see that call.
const twinPatience = 50 * time.Millisecond

// Setters is what the setters of a *sql.DB were last given.
type Setters struct {
	MaxOpen, MaxIdle   int
	Lifetime, IdleTime time.Duration
}

// SettersOf returns a function that reads them. It takes the handle's lock.
func SettersOf(db *sql.DB) func() Setters {
	v := reflect.ValueOf(db).Elem()
	mu, okMu := field[sync.Mutex](v.FieldByName("mu"))
	open, okOpen := field[int](v.FieldByName("maxOpen"))
	idle, okIdle := field[int](v.FieldByName("maxIdleCount"))
	lifetime, okLifetime := field[time.Duration](v.FieldByName("maxLifetime"))
	idleTime, okIdleTime := field[time.Duration](v.FieldByName("maxIdleTime"))
	if !okMu || !okOpen || !okIdle || !okLifetime || !okIdleTime {
		return func() Setters { return Setters{MaxOpen: db.Stats().MaxOpenConnections} }
	}
	return func() Setters {
		mu.Lock()
		defer mu.Unlock()
		return Setters{*open, *idle, *lifetime, *idleTime}
	}
}

// LockOf returns the lock that database/sql holds while it calls ResetSession on
// c, or nil. It must be called from there: c has just been cut off the end of
// the list of idle connections, and is still in that list's array unless another
// has taken its place.
func LockOf(db *sql.DB, c driver.Conn) *sync.Mutex {
	mu, ok := Field[sync.Mutex](db, "mu")
	idle := path(reflect.ValueOf(db), "freeConn")
	if !ok || idle.Kind() != reflect.Slice {
		return nil
	}
	mu.Lock()
	defer mu.Unlock()
	past := idle.Slice(idle.Len(), min(idle.Cap(), idle.Len()+takenAtOnce))
	for i := range past.Len() {
		// One that is not in use may be closing, which writes the field that is read next.
		if inUse, ok := field[bool](path(past.Index(i), "inUse")); !ok || !*inUse {
			continue
		}
		if closed, ok := field[bool](path(past.Index(i), "dbmuClosed")); !ok || *closed {
			continue
		}
		if inner, ok := field[driver.Conn](path(past.Index(i), "ci")); ok && *inner == c {
			lock, _ := field[sync.Mutex](path(past.Index(i), "Mutex"))
			return lock
		}
	}
	return nil
}

// takenAtOnce is how many callers may have taken a connection since, at most.
const takenAtOnce = 16
