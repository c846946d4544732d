package pgxgate

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/multitracer"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/peek"
	"github.com/poolgate/poolgate/internal/pool/virtual"
)

// engine ties a pgxpool to a gate through the pool's hooks and tracers. It is
// the conns.Source of that pool, and the virtual.Source of its *sql.DB.
type engine struct {
	user    *pgxpool.Config
	tracers *multitracer.Tracer // the user's
	conns   *conns.Pool
	pool    *pgxpool.Pool
	poolCtx context.Context // ends when pool is closed
	idle    func() int      // counts what pool has idle
	std     driver.Connector
	db      *sql.DB

	// popMu is held from seeing what pool has idle until its Acquire has acted
	// on that. pgxpool dials whenever it finds nothing, and it reports a
	// release before the connection is back: without this, a caller admitted by
	// that release would dial one connection too many.
	popMu sync.Mutex

	// shared means that idle connections wait in pool. Otherwise only db uses
	// them, and they stay checked out, which is cheaper.
	shared  atomic.Bool
	handles sync.Map // of each open *virtual.DB
	hijacks hijacks
}

func newEngine(ctx context.Context, r recipe, gate *poolgate.Gate, ownGate bool, dbClosed func(*engine)) (*engine, error) {
	control, err := r.control(gate.Config().Conns.ControlDSN)
	if err != nil {
		return nil, fmt.Errorf("poolgate: Config.Conns.ControlDSN: %w", err)
	}
	e := &engine{user: r.user, tracers: tracersOf(r.user.ConnConfig.Tracer)}
	e.shared.Store(e.watchesPool())
	e.conns = conns.New(conns.Options{Gate: gate, OwnGate: ownGate, Source: e, Limits: r.limits(), Values: context.WithoutCancel(ctx), Control: control})
	if e.pool, err = r.build(ctx, e); err != nil {
		e.conns.Abort()
		return nil, err
	}
	if e.idle = peek.IdleCounter(e.pool); e.idle == nil {
		e.idle = func() int { return int(e.pool.Stat().IdleConns()) }
	}
	e.std = stdlib.GetPoolConnector(e.pool)
	e.db = e.openDB(true, func() { dbClosed(e) })
	e.watchClose()
	e.conns.Start()
	return e, nil
}

// openDB returns a new database/sql handle. The setters of the owner reach real connections.
func (e *engine) openDB(owner bool, closed func()) *sql.DB {
	var db *virtual.DB
	sole := func() bool { return !e.shared.Load() }
	db = virtual.Open(virtual.Options{Pool: e.conns, Source: e, Driver: e.std.Driver(), Owner: owner, Sole: sole, OnClose: func() error {
		e.handles.Delete(db)
		closed()
		return nil
	}})
	e.handles.Store(db, nil)
	return db.SQL
}

func (e *engine) eachHandle(f func(*virtual.DB)) {
	for db := range e.handles.Range {
		f(db.(*virtual.DB))
	}
}

// watchClose learns when somebody closes the pgxpool itself. No hook says so,
// but the context of its dials ends then. A dial that goes no further gets it.
func (e *engine) watchClose() {
	_, _ = e.pool.Acquire(&errand{Context: context.Background(), engine: e, poolCtx: &e.poolCtx}) //poolgate:ignore it always fails
	context.AfterFunc(e.poolCtx, func() {
		e.conns.Stop(false)
		e.finish()
	})
}

func (e *engine) finish() {
	e.eachHandle(func(db *virtual.DB) { _ = db.SQL.Close() }) // its only error would be ours, which is nil
}

// errand is the context of a call that the engine makes on its own pgxpool. It
// never ends, so that Acquire waits for the dial's own result.
type errand struct {
	context.Context
	engine  *engine
	poolCtx *context.Context // to be filled in by a dial, which then fails
	link    *link            // to be dialed
	popped  chan struct{}    // closed when that dial has begun
}

type errandKey struct{}

func (er *errand) Value(key any) any {
	if key == (errandKey{}) {
		return er
	}
	return er.Context.Value(key)
}

// takeIdleLocked empties the pgxpool, newest first.
func (e *engine) takeIdleLocked() []*link {
	var idle []*link
	for _, held := range e.pool.AcquireAllIdle(&errand{Context: context.Background(), engine: e}) {
		l := e.linkOf(held.Conn())
		l.held = held
		idle = append(idle, l)
	}
	return idle
}

func putBack(idle []*link) {
	for _, l := range slices.Backward(idle) {
		l.giveBack()
	}
}

// Withdraw implements conns.Source.
func (e *engine) Withdraw(pick func(*conns.Conn) bool) {
	e.popMu.Lock()
	defer e.popMu.Unlock()
	putBack(slices.DeleteFunc(e.takeIdleLocked(), func(l *link) bool { return pick(l.Conn) }))
}

// Dial implements conns.Source. The one way to make a pgxpool dial is to
// acquire from it while it has nothing idle.
func (e *engine) Dial(ctx context.Context, c *conns.Conn) error {
	for {
		l := e.newLink(ctx, c)
		er := &errand{Context: context.Background(), engine: e, link: l, popped: make(chan struct{})}
		var std driver.Conn
		result := make(chan error, 1)

		e.popMu.Lock()
		idle := e.takeIdleLocked()
		go func() {
			// Going through stdlib gives the connection its database/sql side, for life.
			var err error
			std, err = e.std.Connect(er)
			result <- err
		}()
		var err error
		select {
		case <-er.popped:
			putBack(idle)
			e.popMu.Unlock()
			err = <-result
		case err = <-result:
			putBack(idle)
			e.popMu.Unlock()
		}
		if errors.Is(err, errFoundIdle) {
			continue
		}
		if err == nil {
			l.Driver, l.fresh = std, true
		}
		return err
	}
}

// errFoundIdle turns down a connection that was released just as a dial began.
var errFoundIdle = errors.New("poolgate: found an idle connection")

// Tend implements conns.Source.
func (e *engine) Tend() {
	e.eachHandle((*virtual.DB).Tend)
	if e.shared.Load() {
		e.share() // for a connection that came back as sharing began
		e.hijacks.look(e, 0)
	}
}

// Close implements conns.Source. pgxpool's Close waits for every holder.
func (e *engine) Close() {
	if e.poolCtx.Err() == nil {
		go e.pool.Close()
	}
}
