package peek

import (
	"context"
	"reflect"
	"sync"
)

// Pgx runs statements on a *pgconn.PgConn, where neither the user's tracer nor
// the statement cache sees them. It uses exported names only, but cannot import them.
type Pgx struct{ exec reflect.Value }

// Pgx reports false for another driver's connection.
func (in Inside) Pgx() (Pgx, bool) {
	if _, ok := as[interface{ TxStatus() byte }](in); !ok {
		return Pgx{}, false
	}
	exec := in.owner.Addr().MethodByName("Exec")
	return Pgx{exec}, exec.IsValid()
}

// Exec implements dialect.Session.
func (p Pgx) Exec(ctx context.Context, statement string) error {
	_, err := p.Ask(ctx, statement)
	return err
}

// Ask implements dialect.Session.
func (p Pgx) Ask(ctx context.Context, query string) (row []string, _ error) {
	reader := p.exec.Call([]reflect.Value{reflect.ValueOf(ctx), reflect.ValueOf(query)})[0]
	out := reader.MethodByName("ReadAll").Call(nil)
	if err, failed := reflect.TypeAssert[error](out[1]); failed || out[0].Len() == 0 {
		return nil, err
	}
	if rows, _ := reflect.TypeAssert[[][][]byte](out[0].Index(0).Elem().FieldByName("Rows")); len(rows) > 0 {
		for _, value := range rows[0] {
			row = append(row, string(value))
		}
	}
	return row, nil
}

// Members returns the connections that a *pgxpool.Pool counts as its own.
func Members[Conn, Pool any](pool *Pool) (members map[*Conn]bool, ok bool) {
	inner := path(reflect.ValueOf(pool), "p")
	mu, ok := field[sync.Mutex](path(inner, "mux"))
	all := path(inner, "allResources")
	if !ok || all.Kind() != reflect.Slice {
		return nil, false
	}
	mu.Lock()
	defer mu.Unlock()
	members = make(map[*Conn]bool, all.Len())
	for i := range all.Len() {
		value := path(all.Index(i), "value")
		if value.Kind() == reflect.Pointer && value.IsNil() { // it is being dialed
			continue
		}
		conn, ok := field[*Conn](path(value, "conn"))
		if !ok {
			return nil, false
		}
		members[*conn] = true
	}
	return members, true
}

// path returns a field of the struct that v points to, or the zero Value.
func path(v reflect.Value, name string) reflect.Value {
	if v.Kind() != reflect.Pointer || v.Elem().Kind() != reflect.Struct {
		return reflect.Value{}
	}
	return v.Elem().FieldByName(name)
}

// IdleCounter returns a function that counts the idle connections of a
// *pgxpool.Pool, or nil. Stat would walk all of them, and allocate.
func IdleCounter[Pool any](pool *Pool) func() int {
	inner := path(reflect.ValueOf(pool), "p")
	mu, ok := field[sync.Mutex](path(inner, "mux"))
	idle := path(inner, "idleResources")
	if !ok || idle.Kind() != reflect.Pointer {
		return nil
	}
	stack, ok := reflect.TypeAssert[interface{ Len() int }](reflect.NewAt(idle.Type().Elem(), idle.UnsafePointer()))
	if !ok {
		return nil
	}
	return func() int {
		mu.Lock()
		defer mu.Unlock()
		return stack.Len()
	}
}
