package reads

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/internal/pool/peek"
)

// noSuchStatement is the error after a DEALLOCATE ALL, or behind a pooler that keeps no prepared statements.
const noSuchStatement = "26000"

// description is a statement as the server has described it. One with a name is prepared.
type description struct {
	pgconn.StatementDescription
	formats []int16 // of its results; a pipeline keeps them, so they are replaced and never changed
}

type statementKey struct {
	sql      string
	prepared bool
}

// statements follows the connection's QueryExecMode, as pgx's own caches do. Those
// are private, and pgx's Batch empties them, and fails all its queries, on any error.
type statements struct {
	mode     pgx.QueryExecMode
	capacity int
	// named has the statements that the user has prepared by name, or is nil.
	named    *map[string]*pgconn.StatementDescription
	cache    map[statementKey]*description
	stale    []string // prepared, and to be closed
	controls [controls]*description
	// preparing means that the latest queries use prepared statements, so ours may.
	preparing bool
}

func newStatements(conn *pgx.Conn) statements {
	config := conn.Config()
	s := statements{mode: config.DefaultQueryExecMode, capacity: config.StatementCacheCapacity, cache: map[statementKey]*description{}}
	if s.mode == pgx.QueryExecModeCacheDescribe {
		s.capacity = config.DescriptionCacheCapacity
	}
	s.named, _ = peek.Field[map[string]*pgconn.StatementDescription](conn, "preparedStatements")
	return s
}

// newDescription names a statement by its text, so that a pooler that mixes sessions up can never run another.
func newDescription(key statementKey) *description {
	d := &description{StatementDescription: pgconn.StatementDescription{SQL: key.sql}}
	if key.prepared {
		sum := sha256.Sum256([]byte(key.sql))
		d.Name = "poolgate_" + hex.EncodeToString(sum[:24])
	}
	return d
}

// forget has the statement of q described anew, since its tables may have changed.
func (s *statements) forget(q *query) {
	if d := q.description; d != nil {
		s.evict(statementKey{d.SQL, d.Name != ""})
	}
}

func (s *statements) evict(key statementKey) {
	if d := s.cache[key]; d != nil && key.prepared {
		s.stale = append(s.stale, d.Name)
	}
	delete(s.cache, key)
}

// forgetAll is for a server that has lost the prepared statements.
func (s *statements) forgetAll() {
	for key := range s.cache {
		s.evict(key)
	}
	s.controls = [controls]*description{}
}

// describe gives each query its description or its error, in one round trip at most
// unless one fails. The error that it returns is the connection's.
func (s *Session) describe(ctx context.Context, trip time.Duration, queries ...*query) error {
	for {
		missing := s.lookUp(queries)
		if len(missing) == 0 {
			return nil
		}
		done, err := s.fetch(ctx, missing)
		s.settle(ctx, trip)
		for _, d := range missing[:done] {
			s.store(d, queries)
		}
		if err == nil {
			return nil
		}
		blamed := false
		for _, q := range queries {
			if done < len(missing) && q.description == missing[done] {
				q.err, blamed = err, true
			}
			if slices.Contains(missing[done:], q.description) {
				q.description = nil
			}
		}
		if !blamed || s.conn.IsClosed() {
			return err
		}
	}
}

// lookUp fills in the descriptions that are known, and gives the other queries empty ones, which it returns.
func (s *statements) lookUp(queries []*query) (missing []*description) {
	want := func(key statementKey) *description {
		for _, d := range missing {
			if d.SQL == key.sql && (d.Name != "") == key.prepared {
				return d
			}
		}
		missing = append(missing, newDescription(key))
		return missing[len(missing)-1]
	}
	s.preparing = slices.ContainsFunc(queries, func(q *query) bool { return cmp.Or(q.mode, s.mode) == pgx.QueryExecModeCacheStatement })
	for c, d := range s.controls {
		if d == nil && s.preparing {
			// The comment keeps it from sharing its name with a caller's "rollback".
			want(statementKey{controlSQL[c] + controlComment, true})
		}
	}
	for _, q := range queries {
		mode := cmp.Or(q.mode, s.mode)
		key := statementKey{q.text, mode == pgx.QueryExecModeCacheStatement}
		switch {
		case q.err != nil, q.description != nil:
		case s.named != nil && (*s.named)[q.text] != nil:
			q.description = &description{StatementDescription: *(*s.named)[q.text]}
		case mode == pgx.QueryExecModeExec, mode == pgx.QueryExecModeSimpleProtocol: // which could send several statements
		case mode != pgx.QueryExecModeDescribeExec && s.cache[key] != nil:
			q.description = s.cache[key]
		default:
			q.description = want(key)
		}
	}
	return missing
}

const controlComment = " -- poolgate"

// store keeps a new description, in place of one that none of the queries needs if the cache is full.
func (s *statements) store(d *description, queries []*query) {
	for c, sql := range controlSQL {
		if d.Name != "" && d.SQL == sql+controlComment {
			// pgx has a statement with no columns described again at each run. These send no row to fill the column.
			d.Fields = make([]pgconn.FieldDescription, 1)
			s.controls[c] = d
			return
		}
	}
	for key, old := range s.cache {
		if len(s.cache) < s.capacity {
			break
		}
		if !slices.ContainsFunc(queries, func(q *query) bool { return q.description == old }) {
			s.evict(key)
		}
	}
	s.cache[statementKey{d.SQL, d.Name != ""}] = d
}

// fetch asks the server for the descriptions, and returns how many it has filled in.
func (s *Session) fetch(ctx context.Context, missing []*description) (done int, err error) {
	p := s.conn.PgConn().StartPipeline(ctx)
	defer func() { err = cmp.Or(err, p.Close()) }()
	for _, name := range s.stale {
		p.SendDeallocate(name)
	}
	for _, d := range missing {
		if d.Name != "" {
			p.SendDeallocate(d.Name) // an earlier try may have left it
		}
		// Parsing can run the user's functions, such as the check of a domain in a literal.
		p.SendQueryParams(controlSQL[begin], nil, nil, nil, nil)
		p.SendPrepare(d.Name, d.SQL, nil)
		p.SendQueryParams(controlSQL[rollback], nil, nil, nil, nil)
	}
	if err := p.Sync(); err != nil {
		return 0, err
	}
	s.stale = nil
	for done < len(missing) {
		result, err := p.GetResults()
		if err != nil {
			return done, err
		}
		switch result := result.(type) {
		case *pgconn.CloseComplete, *pgconn.ResultReader:
		case *pgconn.StatementDescription:
			missing[done].ParamOIDs, missing[done].Fields = result.ParamOIDs, result.Fields
			done++
		default:
			return done, fmt.Errorf("poolgate: expected the description of a read, got %T", result)
		}
	}
	return done, nil
}
