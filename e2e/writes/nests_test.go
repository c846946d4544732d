package writes_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/idempotent"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/retry"
)

var (
	nestsFlag = flag.Int("nests", 150, "random programs on each handle")
	seedFlag  = flag.Int("seed", 0, "the seed of the first program")
)

// The kinds of step in a program.
const (
	// These call their steps, in order.
	stepDo           = "Do"
	stepIdempotentDo = "IdempotentDo"
	stepReadOnlyDo   = "ReadOnlyDo"
	stepTx           = "Tx"
	stepKeyed        = "Keyed"

	stepInsert    = "insert"
	stepUpsert    = "upsert"    // a write that is harmless to repeat
	stepProcedure = "procedure" // commits an insert, and may then conflict
	stepRead      = "read"
)

// What can go wrong in one run of a step.
const (
	faultNone        = "-"
	faultConflict    = "conflict"
	faultRefused     = "refused"
	faultUnreachable = "unreachable"
	faultReplyLost   = "replyLost"   // of a transaction, that to its COMMIT
	faultRequestLost = "requestLost" // likewise
)

var faultOdds = []string{
	faultNone, faultNone, faultNone, faultNone, faultNone, faultNone,
	faultConflict, faultConflict, faultConflict, faultRefused, faultUnreachable, faultReplyLost, faultRequestLost,
}

// What a function does once one of its steps has failed.
var reactions = []string{"return", "return", "finish and return", "ignore"}

type step struct {
	id       int
	kind     string
	pool     int
	faults   []string // of its first runs
	reaction string
	steps    []*step
}

func (s *step) String() string {
	if s.steps == nil {
		return fmt.Sprint(s.kind, s.faults)
	}
	return fmt.Sprintf("%s@%d%v(%s)%v", s.kind, s.pool, s.faults, s.reaction, s.steps)
}

// promise is what the functions around a step have declared. Programs keep it.
type promise struct{ inTx, idempotent, readOnly bool }

func randomStep(random *rand.Rand, ids *int, depth int, p promise) *step {
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	*ids++
	s := &step{id: *ids, pool: random.IntN(4) / 3, faults: []string{pick(faultOdds...), pick(faultOdds...)}, reaction: pick(reactions...)}
	calls := random.IntN(3) >= depth
	switch {
	case calls && p.readOnly:
		s.kind = pick(stepDo, stepReadOnlyDo)
	case calls:
		s.kind = pick(stepDo, stepDo, stepDo, stepDo, stepIdempotentDo, stepIdempotentDo, stepReadOnlyDo, stepTx, stepTx, stepTx, stepKeyed)
	case p.readOnly:
		s.kind = stepRead
	case p.inTx:
		s.kind = pick(stepInsert, stepInsert, stepRead)
	case p.idempotent:
		s.kind = pick(stepUpsert, stepUpsert, stepRead)
	default:
		s.kind = pick(stepInsert, stepProcedure)
	}
	if calls {
		p.inTx = p.inTx || s.kind == stepTx || s.kind == stepKeyed
		p.idempotent = p.idempotent || s.kind == stepIdempotentDo
		p.readOnly = p.readOnly || s.kind == stepReadOnlyDo
		for range 1 + random.IntN(3) {
			s.steps = append(s.steps, randomStep(random, ids, depth+1, p))
		}
	}
	return s
}

// span covers the statements that ran from one tick to another, on some pools.
type span struct {
	why      string
	from, to int
	pools    []int
}

// machine runs programs on two pools of one database. Each run of a statement
// has a tick of its own, which is stored in the row that it writes.
type machine[T any] struct {
	t     *testing.T
	pools [2]*Env[T]
	keys  [2]*idempotent.Store[T]
	tick  int
	// These come from what the calls of the present program have returned.
	absent  []span
	present []int
	// seen counts outcomes over all programs.
	seen map[string]int
}

// openTx is the innermost transaction around a step.
type openTx[T any] struct {
	tx   T
	pool int
	// written holds the ticks of its own writes that succeeded.
	written []int
	outer   *openTx[T]
}

func (o *openTx[T]) on(pool int) bool { return o != nil && (o.pool == pool || o.outer.on(pool)) }

func (m *machine[T]) run(ctx context.Context, s *step, in *openTx[T]) error {
	switch s.kind {
	case stepDo, stepIdempotentDo, stepReadOnlyDo:
		return m.do(ctx, s, in)
	case stepTx, stepKeyed:
		return m.transact(ctx, s, in)
	}
	return m.statement(ctx, s, in)
}

func (m *machine[T]) runAll(ctx context.Context, s *step, in *openTx[T]) (first error) {
	for _, inner := range s.steps {
		if err := m.run(ctx, inner, in); err != nil && first == nil && s.reaction != "ignore" {
			if first = err; s.reaction == "return" {
				break
			}
		}
	}
	return first
}

func (m *machine[T]) do(ctx context.Context, s *step, in *openTx[T]) error {
	db := m.pools[s.pool].DB.With(retry.Options{Idempotent: s.kind == stepIdempotentDo, ReadOnly: s.kind == stepReadOnlyDo})
	earlier := span{why: "the earlier attempts of " + s.String(), from: m.tick, pools: []int{0, 1}}
	err := db.Do(ctx, func(ctx context.Context) error {
		earlier.to = m.tick
		return m.runAll(ctx, s, in)
	})
	if errors.Is(err, poolgate.ErrOverloaded) || errors.Is(err, retry.ErrRolledBack) {
		m.absent = append(m.absent, earlier)
	}
	m.count("Do", err)
	return err
}

func (m *machine[T]) transact(ctx context.Context, s *step, in *openTx[T]) (err error) {
	e, from := m.pools[s.pool], m.tick
	var last *openTx[T]
	body := func(ctx context.Context, tx T) error {
		last = &openTx[T]{tx: tx, pool: s.pool, outer: in}
		err := m.runAll(ctx, s, last)
		if err == nil && !in.on(s.pool) {
			setTrap(e, s.nextFault(), relay.Commit)
		}
		return err
	}
	if s.kind == stepTx {
		err = e.DB.Tx(ctx, body)
	} else {
		request := idempotent.Request{Key: strconv.Itoa(s.id), Scope: "nests", Payload: []byte("x")}
		_, _, err = idempotent.Do(ctx, m.keys[s.pool], request, func(ctx context.Context, tx T) (int, error) { return 1, body(ctx, tx) })
	}
	switch {
	case err == nil && last != nil && !in.on(s.pool):
		m.present = append(m.present, last.written...)
	case err != nil && !errors.Is(err, retry.ErrOutcomeUnknown):
		m.absent = append(m.absent, span{s.String(), from, m.tick, []int{s.pool}})
	}
	m.count("Tx", err)
	return err
}

func (m *machine[T]) statement(ctx context.Context, s *step, in *openTx[T]) error {
	pool, tick, fault := s.pool, m.tick, s.nextFault()
	if m.tick++; in != nil {
		pool = in.pool
	}
	e, row := m.pools[pool], fmt.Sprintf("%d, %d, %d", s.id, pool, tick)
	query := map[string]string{
		stepRead:      "SELECT " + row,
		stepInsert:    "INSERT INTO effects VALUES (" + row + ", NULL)",
		stepUpsert:    fmt.Sprintf(e.Pick("INSERT INTO effects VALUES (%s, %d) ON CONFLICT DO NOTHING", "INSERT IGNORE INTO effects VALUES (%s, %d)"), row, s.id),
		stepProcedure: fmt.Sprintf("CALL effect(%s, %t)", row, fault == faultConflict),
	}[s.kind]
	switch {
	case fault == faultConflict && s.kind != stepProcedure:
		query = e.Conflict()
	case fault == faultUnreachable:
		// A real outage would have the gate wait before it dials again.
		return &poolgate.Refusal{Reason: poolgate.ReasonUnavailable, Cause: &net.OpError{Op: "dial", Err: io.EOF}}
	case fault == faultRefused && e.Gated:
		return e.ExecOnPool(poolgate.WithClass(ctx, poolgate.Batch), query)
	}
	setTrap(e, fault, relay.Contains(row))
	if in == nil {
		return e.ExecOnPool(ctx, query)
	}
	err := e.Exec(ctx, in.tx, query)
	if err == nil && s.kind == stepInsert {
		in.written = append(in.written, tick)
	}
	return err
}

func (s *step) nextFault() (fault string) {
	if len(s.faults) == 0 {
		return faultNone
	}
	fault, s.faults = s.faults[0], s.faults[1:]
	return fault
}

func setTrap[T any](e *Env[T], fault string, match relay.Match) {
	switch fault {
	case faultReplyLost:
		e.Behind.DropReply(match)
	case faultRequestLost:
		e.Relay.DropRequest(match)
	}
}

func (m *machine[T]) count(call string, err error) {
	switch {
	case err == nil:
		m.seen[call+" succeeded"]++
	case errors.Is(err, retry.ErrOutcomeUnknown):
		m.seen[call+" unknown"]++
	default:
		m.seen[call+" failed"]++
	}
}

// check holds the rows that a program left against what its calls returned.
func (m *machine[T]) check(firstTick int) (faults []string) {
	rows, err := m.pools[0].Server.Observer.Query(fmt.Sprint("SELECT step, pool, tick FROM effects WHERE tick >= ", firstTick))
	Must(m.t, err)
	defer rows.Close()
	steps, ticks := map[int]bool{}, map[int]bool{}
	for rows.Next() {
		var step, pool, tick int
		Must(m.t, rows.Scan(&step, &pool, &tick))
		if steps[step] {
			faults = append(faults, "an effect came twice")
		}
		steps[step], ticks[tick] = true, true
		for _, s := range m.absent {
			if s.from <= tick && tick < s.to && slices.Contains(s.pools, pool) {
				faults = append(faults, "an effect was reported as absent, by "+s.why)
			}
		}
	}
	Must(m.t, rows.Err())
	if slices.ContainsFunc(m.present, func(tick int) bool { return !ticks[tick] }) {
		faults = append(faults, "a write that was reported as committed is missing")
	}
	m.absent, m.present = nil, nil
	return faults
}

// open gives the machine new pools, and with them a full retry budget.
func (m *machine[T]) open(t *testing.T, e *Env[T]) {
	m.t = t
	for i := range m.pools {
		pool := e.On(t, e.RelayDSN, 4)
		pool.DB = pool.NewDB(t, retry.Config{MaxAttempts: 3, BaseDelay: time.Microsecond})
		if e.Gated {
			Must(t, pool.Gate.Update(func(c *poolgate.Config) {
				c.Classes[poolgate.Batch] = poolgate.ClassConfig{Paused: true, MaxWait: time.Millisecond}
			}))
		}
		keys, err := idempotent.New(pool.DB, idempotent.Config{Table: fmt.Sprint("keys", i)})
		Must(t, err)
		t.Cleanup(keys.Close)
		m.pools[i], m.keys[i] = pool, keys
	}
}

// A plain lib/pq pool is left out: database/sql itself repeats a lone statement
// of that driver whose reply is lost.
func TestRandomNestsRepeatNoEffectAndDenyNone(t *testing.T) {
	Each(t, slices.Concat(Gated, Bounced[:1], Plain[:1], Plain[3:]), nests, nests)
}

func nests[T any](t *testing.T, e *Env[T]) {
	e.Server.Exec(t, "CREATE TABLE effects (step int, pool int, tick int PRIMARY KEY, once int UNIQUE)")
	const head, insert = "CREATE PROCEDURE effect(s int, p int, t int, fails boolean) ", "INSERT INTO effects VALUES (s, p, t, NULL); "
	e.Server.Exec(t, head+e.Pick(
		"LANGUAGE plpgsql AS $$ BEGIN "+insert+"COMMIT; IF fails THEN RAISE deadlock_detected; END IF; END $$",
		"BEGIN "+insert+"IF fails THEN "+e.Conflict()+"; END IF; END"))
	m, ids := &machine[T]{seen: map[string]int{}}, 0
	const batch = 50
	for first, end := *seedFlag, *seedFlag+*nestsFlag; first < end; first += batch {
		t.Run(strconv.Itoa(first), func(t *testing.T) {
			m.open(t, e)
			if first == *seedFlag {
				Must(t, errors.Join(m.keys[0].Migrate(t.Context()), m.keys[1].Migrate(t.Context())))
			}
			for seed := first; seed < min(first+batch, end); seed++ {
				program := randomStep(rand.New(rand.NewPCG(uint64(seed), 0)), &ids, 0, promise{})
				text, firstTick := program.String(), m.tick
				err := m.run(t.Context(), program, nil)
				if faults := m.check(firstTick); faults != nil {
					t.Errorf("seed %d: %s\n%s\nreturned %v", seed, strings.Join(slices.Compact(faults), "; "), text, err)
				}
			}
			m.seen["retries"] += int(m.pools[0].DB.Stats().Retries + m.pools[1].DB.Stats().Retries)
		})
	}
	t.Log(m.seen)
	if *nestsFlag >= batch && (len(m.seen) != 7 || m.seen["retries"] == 0) {
		t.Error("some outcome never came up: the faults did not bite")
	}
}
