package differential

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/sqlgate"
)

// A call is one call of a method, with random arguments and a random fate.
type call struct {
	*side
	h      *handle
	ctx    context.Context
	cancel context.CancelFunc
	fate   string
	text   statement
	query  string
	args   []any

	prepares bool
}

// A statement has an id and a value for parameters, or for literals.
type statement string

const (
	insert  statement = "insert into item values (%[1]s, %[2]s, %[3]s)"
	read    statement = "select %[3]s, (select count(*) from item) + n from three where n < %[1]s and coalesce(%[2]s, '') <> 'no' order by n"
	invalid statement = "select missing from item where id = %[1]s and v = %[2]s"
	stall   statement = "stall"
)

// sqlOf returns a statement's text, with placeholders.
func (s *side) sqlOf(text statement) string {
	if text == stall {
		return s.dialect.stall
	}
	return fmt.Sprintf(string(text), s.dialect.params[0], s.dialect.params[1], s.dialect.session)
}

type valuer func() (driver.Value, error)

func (v valuer) Value() (driver.Value, error) { return v() }

var values = []any{
	"a", "b", "it's", "no", "é", nil, []byte("bytes"), 7, uint64(math.MaxUint64), 1234567.89, true, struct{}{}, (*string)(nil),
	time.Date(2020, 1, 2, 3, 4, 5, 0, time.UTC), sql.NullString{String: "c", Valid: true}, sql.Named("v", "named"),
	valuer(func() (driver.Value, error) { return "valued", nil }),
	valuer(func() (driver.Value, error) { return nil, errUser }),
}

// call makes a call and notes what comes of it.
func (s *side) call(h *handle, name, step string) {
	c := &call{side: s, h: h, text: pick(s, insert, insert, insert, read, read, read, invalid)}
	c.prepares = strings.HasPrefix(name, "Prepare")
	c.fate = pick(s, "live", "live", "live", "live", "live", "live", "deadline", "deadline", "cancelled", "expired", "stalls", "trapped")
	takesContext := strings.HasSuffix(name, "Context") || name == "BeginTx" || name == "Conn" || s.kind == pgxPool
	runsSQL := strings.HasPrefix(name, "Exec") || strings.HasPrefix(name, "Query") || name == "SendBatch"
	_, prepared := h.v.(*sql.Stmt)
	switch {
	case !takesContext, c.fate == "trapped" && h != s.root, c.fate == "stalls" && (!runsSQL || h.closed || s.root.closed):
		c.fate = "live"
	case c.fate == "stalls", c.fate == "live" && c.prepares && s.oneIn(4):
		c.text = stall
	}
	if prepared {
		if c.text = h.text; c.text == stall && runsSQL && !takesContext {
			s.begin(step + " is skipped")
			return
		} else if c.text == stall && runsSQL {
			c.fate = "stalls"
		} else if c.fate == "stalls" {
			c.fate = "live"
		}
	}
	c.query, c.args = s.sqlOf(c.text), []any{s.number * 10, pick(s, "plain", pick(s, values...))}
	switch {
	case c.text == stall:
		c.args = nil
	case s.oneIn(20):
		c.args = c.args[:1]
	case s.oneIn(4) && !prepared && runsSQL:
		c.query, c.args = fmt.Sprintf(string(c.text), fmt.Sprint(c.args[0]), "'literal'", s.dialect.session), nil
	}
	s.begin(fmt.Sprintf("%s/%s #%d on %s: %.6s %s", step, c.fate, s.number, h.name, c.text, unstable.ReplaceAllString(fmt.Sprint(c.args), "_")))
	c.meetFate(methodsOf(h.v)[name])
}

// meetFate makes the call's context, runs the method, and ends the context when its fate says.
func (c *call) meetFate(method func(*call)) {
	deadline := map[string]time.Time{"deadline": farDeadline, "expired": time.Unix(1, 0)}[c.fate]
	if deadline.IsZero() {
		c.ctx, c.cancel = context.WithCancel(c.context())
	} else {
		c.ctx, c.cancel = context.WithDeadline(c.context(), deadline)
	}
	switch c.fate {
	case "cancelled":
		c.cancel()
	case "stalls":
		defer c.cancelWhenStalled(c.cancel)()
	case "trapped":
		c.setTrap()
	}
	before, holder := len(c.handles), c.h.holder()
	method(c)
	if holder != nil && !holder.closed {
		// pgx may have given the connection up with no failed read, and be closing it in the background.
		if h, ok := holder.v.(interface{ Conn() *pgx.Conn }); ok && h.Conn().IsClosed() {
			ended(h.Conn().PgConn().CleanupDone(), *patience)
		}
	}
	c.allowDiscard()
	c.allowEitherFault()
	c.allowKeptStmt(holder)
	if len(c.handles) == before {
		defer c.cancel() // a context that ends after its call must have no effect
	}
	if c.ctx.Err() == nil {
		return
	}
	if c.fate == "stalls" {
		c.allowKill()
	} else if holder != nil && (c.kind == libpq || c.kind == modernc) {
		c.unpredictable() // these start the statement, and race to stop it
	} else if c.fate == "trapped" && (c.pgx == nil && c.kind != pgxStdlib || len(c.handles) > before) {
		c.unpredictable()
	}
	if holder != nil && !holder.closed && !c.racy {
		if c.usable(holder) {
			c.note("next call:", classify(querier{holder.v}.exec(c.context(), "select 1")))
		}
		c.release(holder)
	}
}

// cancelWhenStalled calls cancel once the server is in an endless statement.
func (s *side) cancelWhenStalled(cancel func()) (stop func()) {
	ctx, quit := context.WithCancel(context.Background())
	before := sqliteStalls.Load()
	done := spawn(func() {
		stalled := func() bool { return s.db.stalling() || s.kind == modernc && sqliteStalls.Load() > before }
		eventually(time.Minute, func() bool { return ctx.Err() != nil || stalled() })
		cancel()
	})
	return func() { quit(); <-done }
}

// setTrap has one hook fail, reject its connection or end the call's context.
func (c *call) setTrap() {
	hook := pick(c.side, "BeforeConnect", "AfterConnect", "ShouldPing", "PrepareConn", "ResetSession", "QueryStart", "AcquireStart")
	action, times := pick(c.side, errUser, errReject, context.Canceled), pick(c.side, 1, 1, 100)
	if hook == "AfterConnect" { // pgxpool would race the cancel with the new connection
		action = errUser
	}
	c.note(hook, action.Error(), times)
	c.unordered = true
	left := make(chan error, times)
	for range times {
		left <- action
	}
	close(left)
	c.ctx = context.WithValue(c.ctx, trapKey{}, func(name string) error {
		if name != hook {
			return nil
		}
		if err := <-left; err != context.Canceled { //nolint:errorlint // it is one of the three actions
			return err
		}
		c.cancel()
		return nil
	})
}

// keep notes err, and otherwise adds h to the program's handles.
func (c *call) keep(err error, h *handle) {
	if c.note(err); err == nil {
		h.name, h.parent = fmt.Sprint("#", c.number), c.h
		h.holds = h.exclusive && c.h == c.root
		h.exclusive = h.exclusive && !h.holds
		c.handles = append(c.handles, h)
	}
}

// closing ends what came from the call's handle, which is about to end too.
func (c *call) closing() {
	c.releaseChildren(c.h)
	c.h.closed = true
}

// openRows are rows that a later step reads.
type openRows struct{ read func() }

func (*openRows) Read() {}

// readRows reads rows now, or in a later step.
func (c *call) readRows(rows interface {
	pgx.Row
	Next() bool
	Err() error
}, closeRows func()) {
	limit := pick(c.side, 0, 1, 9, 9)
	if c.text != read {
		limit = 9
	}
	finish := func() {
		for n := 0; n < limit && rows.Next(); n++ {
			c.scan(rows)
		}
		closeRows()
		c.note("rows:", rows.Err())
	}
	if _, prepared := c.h.v.(*sql.Stmt); c.text == read && c.fate == "live" && !prepared && c.oneIn(3) && rows.Err() == nil {
		c.keep(nil, &handle{v: &openRows{finish}, exclusive: true, release: closeRows})
	} else {
		finish()
	}
}

func (s *side) scan(row pgx.Row) {
	var session, n int64
	if err := row.Scan(&session, &n); err != nil {
		s.note(err)
	} else {
		s.note(n, "from", s.session(fmt.Sprint(session)))
	}
}

func methodsOf(v any) map[string]func(*call) {
	switch v.(type) {
	case *openRows:
		return map[string]func(*call){"Read": func(c *call) {
			c.closing()
			c.h.v.(*openRows).read()
		}}
	case *sql.Stmt:
		return stmtMethods
	case sqlQuerier:
		return sqlMethods
	}
	return pgxMethods
}

// as returns the call's receiver.
func as[T any](c *call) T { return c.h.v.(T) }

// plain is what *sql.DB and *sql.Tx offer without a context.
type plain interface {
	Exec(string, ...any) (sql.Result, error)
	Query(string, ...any) (*sql.Rows, error)
	QueryRow(string, ...any) *sql.Row
	Prepare(string) (*sql.Stmt, error)
}

type (
	preparer interface {
		PrepareContext(context.Context, string) (*sql.Stmt, error)
	}
	sqlBeginner interface {
		BeginTx(context.Context, *sql.TxOptions) (*sql.Tx, error)
	}
	pgxBeginner interface {
		BeginTx(context.Context, pgx.TxOptions) (pgx.Tx, error)
	}
)

var stmtMethods = map[string]func(*call){
	"Exec":            func(c *call) { c.result(as[*sql.Stmt](c).Exec(c.args...)) },
	"ExecContext":     func(c *call) { c.result(as[*sql.Stmt](c).ExecContext(c.ctx, c.args...)) },
	"Query":           func(c *call) { c.sqlRows(as[*sql.Stmt](c).Query(c.args...)) },
	"QueryContext":    func(c *call) { c.sqlRows(as[*sql.Stmt](c).QueryContext(c.ctx, c.args...)) },
	"QueryRow":        func(c *call) { c.scan(as[*sql.Stmt](c).QueryRow(c.args...)) },
	"QueryRowContext": func(c *call) { c.scan(as[*sql.Stmt](c).QueryRowContext(c.ctx, c.args...)) },
	"Close":           func(c *call) { c.closing(); c.note(as[*sql.Stmt](c).Close()) },
}

var sqlMethods = map[string]func(*call){
	"Exec":            func(c *call) { c.result(as[plain](c).Exec(c.query, c.args...)) },
	"ExecContext":     func(c *call) { c.result(as[sqlQuerier](c).ExecContext(c.ctx, c.query, c.args...)) },
	"Query":           func(c *call) { c.sqlRows(as[plain](c).Query(c.query, c.args...)) },
	"QueryContext":    func(c *call) { c.sqlRows(as[sqlQuerier](c).QueryContext(c.ctx, c.query, c.args...)) },
	"QueryRow":        func(c *call) { c.scan(as[plain](c).QueryRow(c.query, c.args...)) },
	"QueryRowContext": func(c *call) { c.scan(as[sqlQuerier](c).QueryRowContext(c.ctx, c.query, c.args...)) },
	"Prepare":         func(c *call) { c.stmt(as[plain](c).Prepare(c.query)) },
	"PrepareContext":  func(c *call) { c.stmt(as[preparer](c).PrepareContext(c.ctx, c.query)) },
	"Stmt":            func(c *call) { c.adopt(as[*sql.Tx](c).Stmt) },
	"StmtContext": func(c *call) {
		c.adopt(func(stmt *sql.Stmt) *sql.Stmt { return as[*sql.Tx](c).StmtContext(c.ctx, stmt) })
	},
	"Ping":        func(c *call) { c.note(c.sql.Ping()) },
	"PingContext": func(c *call) { c.note(as[interface{ PingContext(context.Context) error }](c).PingContext(c.ctx)) },
	"Begin":       func(c *call) { c.sqlTx(c.sql.Begin()) },
	"BeginTx": func(c *call) {
		level := pick(c.side, sql.LevelDefault, sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelLinearizable)
		c.sqlTx(as[sqlBeginner](c).BeginTx(c.ctx, pick(c.side, nil, &sql.TxOptions{Isolation: level, ReadOnly: c.oneIn(3)})))
	},
	"Commit":   func(c *call) { c.closing(); c.note(as[*sql.Tx](c).Commit()) },
	"Rollback": func(c *call) { c.closing(); c.note(as[*sql.Tx](c).Rollback()) },
	"Conn": func(c *call) {
		conn, err := c.sql.Conn(c.ctx)
		c.keep(err, &handle{v: conn, exclusive: true, release: func() { _ = conn.Close() }})
	},
	"Raw": func(c *call) {
		c.note(sqlgate.Raw(c.ctx, as[*sql.Conn](c), func(conn driver.Conn) error { c.note(fmt.Sprintf("%T", conn)); return nil }))
		c.releaseChildren(c.h)
		err := pick(c.side, nil, errUser, driver.ErrBadConn)
		c.note(as[*sql.Conn](c).Raw(func(any) error { return err }))
		c.h.closed = c.h.closed || err == driver.ErrBadConn //nolint:errorlint // picked above
	},
	"Close": func(c *call) {
		if c.h != c.root {
			c.releaseChildren(c.h)
		} else if c.held() > 0 && c.oneIn(2) {
			c.releaseAll()
		}
		c.h.closed = true
		c.note(as[interface{ Close() error }](c).Close())
		if c.h == c.root && c.onlyDB() && c.gate == nil {
			go c.pgx.Close() // a gated pool closes with its only handle
			c.await("idle connections to close", func() bool { return c.connections() <= c.held() })
		}
	},
	"Driver":          func(c *call) { c.note(fmt.Sprintf("%T", c.sql.Driver())) },
	"Stats":           func(c *call) { c.sql.Stats() },
	"SetMaxOpenConns": setter(func(c *call) { c.allowShrinking(); c.resize(c.rng.IntN(5)); c.tuned = true; c.note(c.limit) }),
	"SetMaxIdleConns": setter(func(c *call) {
		n := c.allowedIdle(c.rng.IntN(5) - 1)
		c.shrinking()
		c.sql.SetMaxIdleConns(n)
		c.allowSetterDelay(n > c.limit)
		c.tuned = true
		c.note(n)
	}),
	"SetConnMaxLifetime": setter(func(c *call) { c.expire(c.sql.SetConnMaxLifetime) }),
	"SetConnMaxIdleTime": setter(func(c *call) { c.expire(c.sql.SetConnMaxIdleTime) }),
}

// setter leaves out a setter of pgxgate's DB. It acts as that of sql.Open's
// handle, which is not the bare side here.
func setter(set func(*call)) func(*call) {
	return func(c *call) {
		if !c.onlyDB() && !c.root.closed { // database/sql can panic in a setter after Close
			set(c)
		}
	}
}

func (c *call) result(r sql.Result, err error) {
	if c.note(err); err == nil && c.text == insert {
		c.note(r.RowsAffected())
		_, err := r.LastInsertId()
		c.note(err)
	}
}

func (c *call) sqlRows(rows *sql.Rows, err error) {
	if c.note(err); err != nil {
		return
	}
	types, _ := rows.ColumnTypes() // an error shows again in Err
	for _, t := range types {
		c.note(t.Name(), t.DatabaseTypeName(), t.ScanType(), fmt.Sprint(t.Nullable()), fmt.Sprint(t.Length()), fmt.Sprint(t.DecimalSize()))
	}
	c.readRows(rows, func() { _ = rows.Close() })
}

func (c *call) stmt(stmt *sql.Stmt, err error) {
	c.keptStmt = c.keptStmt || c.onlyDB() && c.h == c.root
	c.keep(err, &handle{v: stmt, text: c.text, release: func() { _ = stmt.Close() }})
}

// adopt brings one of the pool's statements into a transaction.
func (c *call) adopt(into func(*sql.Stmt) *sql.Stmt) {
	for _, h := range c.handles {
		if stmt, ok := h.v.(*sql.Stmt); ok && h.parent == c.root {
			c.text = h.text
			c.stmt(into(stmt), nil)
			return
		}
	}
}

func (c *call) sqlTx(tx *sql.Tx, err error) {
	c.keep(err, &handle{v: tx, exclusive: true, release: func() { _ = tx.Rollback() }})
}

// shrinking is for a call that can return several connections to a pgxpool at
// once. Its hook puts them back in any order.
func (s *side) shrinking() {
	s.racy = s.racy || s.kind == pgxDB && s.tuned && s.hooks && s.size > 1
}

// expire sets a limit that idle connections are past, and then lifts it.
func (c *call) expire(set func(time.Duration)) {
	set(time.Hour) // from a longer limit, database/sql acts on a shorter one at once
	if c.oneIn(2) {
		set(time.Nanosecond)
		c.await("idle connections to expire", func() bool { return c.gate != nil || c.sql.Stats().Idle == 0 })
		if c.shrinking(); !c.racy {
			c.settle()
		}
	}
	set(0)
}

var pgxMethods = map[string]func(*call){
	"Exec":     func(c *call) { c.note(as[pgxQuerier](c).Exec(c.ctx, c.query, c.args...)) },
	"QueryRow": func(c *call) { c.scan(as[pgxQuerier](c).QueryRow(c.ctx, c.query, c.args...)) },
	"Query": func(c *call) {
		rows, err := as[pgxQuerier](c).Query(c.ctx, c.query, c.args...)
		c.note(err)
		c.readRows(rows, rows.Close)
	},
	"SendBatch": func(c *call) {
		var b pgx.Batch
		b.Queue(c.sqlOf(insert), c.number*10+1, "batch")
		b.Queue(c.query, c.args...)
		results := as[pgxQuerier](c).SendBatch(c.ctx, &b)
		for range c.rng.IntN(3) {
			c.note(results.Exec())
		}
		c.note(results.Close())
	},
	"CopyFrom": func(c *call) {
		n, err := c.copyRows(c.ctx, as[pgxQuerier](c), c.number*10, 3, pick(c.side, nil, nil, func() error { return errUser }))
		c.note(n, classify(err)) // the text depends on the session's cache
	},
	"Ping":  func(c *call) { c.note(as[interface{ Ping(context.Context) error }](c).Ping(c.ctx)) },
	"Begin": func(c *call) { c.pgxTx(as[pgxQuerier](c).Begin(c.ctx)) },
	"BeginTx": func(c *call) {
		c.pgxTx(as[pgxBeginner](c).BeginTx(c.ctx, pick(c.side, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, pgx.TxOptions{AccessMode: pgx.ReadOnly},
			pgx.TxOptions{BeginQuery: "begin; select 1", CommitQuery: "end"}, pgx.TxOptions{BeginQuery: "begin wrongly"})))
	},
	"Commit": func(c *call) { c.closing(); c.note(as[pgx.Tx](c).Commit(c.ctx)) },
	"Rollback": func(c *call) {
		c.closing()
		if c.note(as[pgx.Tx](c).Rollback(c.ctx)); c.ctx.Err() != nil {
			c.allowGrace()
		}
	},
	"Prepare": func(c *call) {
		_, err := as[pgx.Tx](c).Prepare(c.ctx, fmt.Sprint("name", c.number), c.query)
		c.note(err)
	},
	"LargeObjects": func(c *call) {
		objects := as[pgx.Tx](c).LargeObjects()
		oid, err := objects.Create(c.ctx, 0)
		c.note(err, objects.Unlink(c.ctx, oid))
	},
	"Conn": func(c *call) {
		if conn := as[interface{ Conn() *pgx.Conn }](c).Conn(); !c.h.closed {
			c.note(c.on(conn), conn.IsClosed(), string(conn.PgConn().TxStatus()), conn.Config().DefaultQueryExecMode)
		}
	},
	"Acquire": func(c *call) { c.pgxConn(c.pgx.Acquire(c.ctx)) },
	"AcquireAllIdle": func(c *call) {
		for _, conn := range c.pgx.AcquireAllIdle(c.ctx) {
			c.pgxConn(conn, nil)
		}
	},
	"AcquireFunc": func(c *call) {
		c.note(c.pgx.AcquireFunc(c.ctx, func(conn *pgxpool.Conn) error {
			_, err := conn.Exec(c.ctx, c.query, c.args...)
			return err
		}))
	},
	"Release": func(c *call) {
		c.closing()
		if c.oneIn(4) {
			c.note(as[*pgxpool.Conn](c).Exec(c.context(), "begin"))
		}
		c.rejectReleased.Store(c.oneIn(4))
		defer c.rejectReleased.Store(false)
		as[*pgxpool.Conn](c).Release()
		as[*pgxpool.Conn](c).Release()
		c.settle()
	},
	"Hijack": func(c *call) {
		c.closing()
		conn := as[*pgxpool.Conn](c).Hijack()
		c.settle()
		c.note(conn.Exec(c.context(), c.query, c.args...))
		c.note(conn.Close(c.context()))
	},
	"Reset": func(c *call) {
		c.pgx.Reset()
		c.await("idle connections to close", func() bool { return c.gate != nil || c.connections() <= c.held() })
	},
	"Stat": func(c *call) { c.pgx.Stat() },
	"Config": func(c *call) {
		config := c.pgx.Config()
		c.note(config.MaxConns, config.MinConns, config.MaxConnLifetime, config.MaxConnIdleTime, config.HealthCheckPeriod, config.PingTimeout,
			config.ConnConfig.ConnectTimeout, config.PrepareConn != nil, config.AfterRelease != nil, fmt.Sprintf("%T", config.ConnConfig.Tracer))
	},
	"Close": func(c *call) {
		c.releaseAll()
		c.h.closed = true
		c.pgx.Close()
	},
}

func (c *call) pgxTx(tx pgx.Tx, err error) {
	c.keep(err, &handle{v: tx, exclusive: true, release: func() { _ = tx.Rollback(c.context()) }})
}

func (c *call) pgxConn(conn *pgxpool.Conn, err error) {
	c.keep(err, &handle{v: conn, exclusive: true, release: conn.Release})
}

// copyRows copies n rows. If midway is set, the source calls it halfway, and
// then stops with its error.
func (s *side) copyRows(ctx context.Context, to pgxQuerier, first, n int, midway func() error) (int64, error) {
	i := -1
	return to.CopyFrom(ctx, pgx.Identifier{"item"}, []string{"id", "v", "session"}, pgx.CopyFromFunc(func() ([]any, error) {
		if i++; i == n/2 && midway != nil {
			return nil, midway()
		} else if i == n {
			return nil, nil
		}
		return []any{first + i, "copied", 0}, nil
	}))
}
