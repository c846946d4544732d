package inspect

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/internal/pool/activity"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

const (
	// The server's own timeout comes this much before ours, which would cost the
	// connection, and with it perhaps the last slot.
	timeoutGrace = 500 * time.Millisecond
	samplePeriod = 200 * time.Millisecond
)

// database is what differs between servers.
type database interface {
	sample(ctx context.Context) (*Server, error)
	memory(ctx context.Context) (Memory, error)
	// signal returns false if the backend is no longer as it was sampled.
	signal(ctx context.Context, stop Stop) (bool, error)
	address() string
	close()
}

// Sampler keeps one connection to the server and one to each PgBouncer, and logs
// in again after losing one. It is not safe for concurrent use.
type Sampler struct {
	db       database
	consoles []*pgSession
	clients  []*adminclient.Client
}

// Close closes the connections.
func (s *Sampler) Close() {
	if s.db != nil {
		s.db.close()
	}
	for _, console := range s.consoles {
		console.close()
	}
}

// Sample asks every source, side by side.
func (s *Sampler) Sample(ctx context.Context) *Snapshot { return s.sample(ctx, s.clients) }

func (s *Sampler) sample(ctx context.Context, clients []*adminclient.Client) *Snapshot {
	var (
		asking     sync.WaitGroup
		snap       Snapshot
		serverErr  error
		poolers    = make([]*Pooler, len(s.consoles))
		poolerErrs = make([]error, len(s.consoles))
	)
	if s.db != nil {
		asking.Go(func() { snap.Server, serverErr = s.db.sample(ctx) })
	}
	for i, console := range s.consoles {
		asking.Go(func() { poolers[i], poolerErrs[i] = samplePooler(ctx, console) })
	}
	statuses := adminclient.Each(ctx, clients, (*adminclient.Client).Status)
	asking.Wait()

	silent := func(source string, err error) {
		snap.Silent++
		snap.Unseen = append(snap.Unseen, source+": "+activity.Explain(err))
	}
	switch {
	case s.db == nil:
		snap.Unseen = append(snap.Unseen, "the database: no --dsn")
	case serverErr != nil:
		const tooManyConnections, erConCount = "53300", 1040
		snap.TurnedAway = dialect.SQLState(serverErr) == tooManyConnections || dialect.MySQLNumber(serverErr) == erConCount
		silent("the database at "+s.db.address(), serverErr)
	default:
		snap.Unseen = append(snap.Unseen, snap.Server.unseen...)
	}
	for i, err := range poolerErrs {
		if err != nil {
			silent("PgBouncer at "+s.consoles[i].address(), err)
		} else {
			snap.Poolers = append(snap.Poolers, poolers[i])
		}
	}
	names := map[string]int{}
	for _, r := range statuses {
		names[r.Value.Instance]++
	}
	for _, r := range statuses {
		if r.Err != nil {
			silent("the instance at "+r.Client.Name, r.Err)
		} else {
			snap.Instances = append(snap.Instances, &Instance{r.Client, r.Value, names[r.Value.Instance] > 1})
		}
	}
	if len(s.consoles) == 0 && snap.Server != nil && snap.Server.IsPostgres() {
		snap.Unseen = append(snap.Unseen, "a queue in PgBouncer, if there is one: no --pgbouncer")
	}
	if len(s.clients) == 0 {
		snap.Unseen = append(snap.Unseen, "the applications' own queues and call sites: no --admin")
	}
	tie(&snap)
	return &snap
}

// Collect samples for about d. It asks the instances, whose totals cover the
// time between, only at the start and the end.
func (s *Sampler) Collect(ctx context.Context, d time.Duration) (Window, error) {
	w := Window{s.Sample(ctx)}
	for end := time.Now().Add(d); !w[0].Empty(); {
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(samplePeriod):
		}
		if !time.Now().Before(end) {
			w = append(w, s.Sample(ctx))
			break
		}
		w = append(w, s.sample(ctx, nil))
	}
	return w, cmp.Or(ctx.Err(), w.Last().Err())
}

// Err is not nil for an empty snapshot, and says what each source answered.
func (s *Snapshot) Err() error {
	if !s.Empty() {
		return nil
	}
	return errors.New("could not see:\n" + strings.Join(Bullets(s.Unseen), "\n"))
}

// Memory returns what the server lets our role know of its memory.
func (s *Sampler) Memory(ctx context.Context) Memory {
	if s.db == nil {
		return Memory{}
	}
	m, _ := s.db.memory(ctx) // what could not be read is zero
	return m
}

// ErrMovedOn means that a backend was left alone because it had changed.
var ErrMovedOn = errors.New("it has ended or moved on to other work, and was left alone")

// Signal stops the statement or the session of a backend from an earlier sample,
// after checking that it is still at it.
func (s *Sampler) Signal(ctx context.Context, stop Stop) error {
	sent, err := s.db.signal(ctx, stop)
	if err == nil && !sent {
		return ErrMovedOn
	}
	return err
}

// finish sorts sessions into clients and the lock tree.
func (s *Server) finish(sessions []*Backend) {
	s.at, s.Locks = time.Now(), lockTree(sessions)
	redacted, database := map[string]string{}, dialect.MySQL
	if s.IsPostgres() {
		database = dialect.PostgreSQL
	}
	for _, b := range sessions {
		if _, ok := redacted[b.Query]; !ok {
			redacted[b.Query] = dialect.Redact(database, b.Query)
		}
		b.Query, b.Digest, b.at = redacted[b.Query], digest(b.Query, s.IsPostgres()), s.at
		if b.Internal == "" {
			s.Backends = append(s.Backends, b)
			if b.session != "" {
				b.setRef()
			}
		}
	}
}

// limitsQuery names the columns of the query that poolgate plan uses.
func limitsQuery(f *dialect.Flavor) string {
	return "with limits (max_connections, reserved, user_limit) as (" + f.ConnectionLimits() + ") select * from limits"
}

func (s *Server) setLimits(r activity.Row) {
	s.MaxConnections, s.Reserved, s.UserLimit = r.Int("max_connections"), r.Int("reserved"), r.Int("user_limit")
}
