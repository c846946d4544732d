package pgxgate

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"runtime"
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

// bridge ties a pgxpool to a gate through the pool's hooks and tracers. It is
// the conns.Source of that pool, and the virtual.Source of its *sql.DB.
type bridge struct {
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
	reads   func() *Reads
}

func newBridge(ctx context.Context, r recipe, gate *poolgate.Gate, ownGate bool, dbClosed func(*bridge)) (*bridge, error) {
	control, err := r.control(gate.Config().Conns.ControlDSN)
	if err != nil {
		return nil, fmt.Errorf("poolgate: Config.Conns.ControlDSN: %w", err)
	}
	b := &bridge{user: r.user, tracers: tracersOf(r.user.ConnConfig.Tracer)}
	b.shared.Store(b.hasPoolHooks())
	b.conns = conns.New(conns.Options{Gate: gate, OwnGate: ownGate, Source: b, Limits: r.limits(), Values: context.WithoutCancel(ctx), Control: control})
	if b.pool, err = r.build(ctx, b); err != nil {
		b.conns.Abort()
		return nil, err
	}
	if b.idle = peek.IdleCounter(b.pool); b.idle == nil {
		b.idle = func() int { return int(b.pool.Stat().IdleConns()) }
	}
	b.std = stdlib.GetPoolConnector(b.pool)
	b.db = b.openDB(true, func() { dbClosed(b) })
	b.reads = sync.OnceValue(b.newReads)
	b.followClose()
	b.conns.Start()
	return b, nil
}

// openDB returns a new database/sql handle. The setters of the owner reach real connections.
func (b *bridge) openDB(owner bool, closed func()) *sql.DB {
	var db *virtual.DB
	sole := func() bool { return !b.shared.Load() }
	db = virtual.Open(virtual.Options{Pool: b.conns, Source: b, Driver: b.std.Driver(), Owner: owner, Sole: sole, OnClose: func() error {
		b.handles.Delete(db)
		closed()
		return nil
	}})
	b.handles.Store(db, nil)
	return db.SQL
}

func (b *bridge) eachHandle(f func(*virtual.DB)) {
	for db := range b.handles.Range {
		f(db.(*virtual.DB))
	}
}

// followClose learns when somebody closes the pgxpool itself. No hook says so,
// but the context of its dials ends then. A dial that goes no further gets it.
func (b *bridge) followClose() {
	_, _ = b.pool.Acquire(&ownCall{Context: context.Background(), bridge: b, poolCtx: &b.poolCtx}) //poolgate:ignore it always fails
	context.AfterFunc(b.poolCtx, func() {
		b.conns.Stop(false)
		b.finish()
	})
}

func (b *bridge) finish() {
	b.eachHandle(func(db *virtual.DB) { _ = db.SQL.Close() }) // its only error would be ours, which is nil
}

// ownCall is the context of a call that the bridge makes on its own pgxpool. It
// never ends, so that Acquire waits for the dial's own result.
type ownCall struct {
	context.Context
	bridge  *bridge
	poolCtx *context.Context // to be filled in by a dial, which then fails
	link    *link            // to be dialed
	popped  chan struct{}    // closed when that dial has begun
}

type ownCallKey struct{}

func (er *ownCall) Value(key any) any {
	if key == (ownCallKey{}) {
		return er
	}
	return er.Context.Value(key)
}

// takeIdleLocked empties the pgxpool, newest first.
func (b *bridge) takeIdleLocked() []*link {
	var idle []*link
	for _, held := range b.pool.AcquireAllIdle(&ownCall{Context: context.Background(), bridge: b}) {
		l := b.linkOf(held.Conn())
		l.held = held
		idle = append(idle, l)
	}
	return idle
}

// putBack keeps their order, though with an AfterRelease hook pgxpool stores
// each on another goroutine.
func (b *bridge) putBack(idle []*link) {
	for _, l := range slices.Backward(idle) {
		before := b.idle()
		l.giveBack()
		for yields := 0; yields < offerYields && b.idle() <= before && l.Idle(); yields++ {
			runtime.Gosched()
		}
	}
}

// Withdraw implements conns.Source.
func (b *bridge) Withdraw(pick func(*conns.Conn) bool) {
	b.popMu.Lock()
	defer b.popMu.Unlock()
	b.putBack(slices.DeleteFunc(b.takeIdleLocked(), func(l *link) bool { return pick(l.Conn) }))
}

// Dial implements conns.Source. The one way to make a pgxpool dial is to
// acquire from it while it has nothing idle.
func (b *bridge) Dial(ctx context.Context, c *conns.Conn) error {
	for {
		l := b.newLink(ctx, c)
		er := &ownCall{Context: context.Background(), bridge: b, link: l, popped: make(chan struct{})}
		var std driver.Conn
		result := make(chan error, 1)

		b.popMu.Lock()
		idle := b.takeIdleLocked()
		go func() {
			// Going through stdlib gives the connection its database/sql side, for life.
			var err error
			std, err = b.std.Connect(er)
			result <- err
		}()
		var err error
		select {
		case <-er.popped:
			b.putBack(idle)
			b.popMu.Unlock()
			err = <-result
		case err = <-result:
			b.putBack(idle)
			b.popMu.Unlock()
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
func (b *bridge) Tend() {
	b.eachHandle((*virtual.DB).Tend)
	if b.shared.Load() {
		b.share() // for a connection that came back as sharing began
		b.hijacks.look(b, 0)
	}
}

// Close implements conns.Source. pgxpool's Close waits for every holder.
func (b *bridge) Close() {
	if b.poolCtx.Err() == nil {
		go b.pool.Close()
	}
}
