package drill

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/poolgate/poolgate/lab/anydb"
	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
	"github.com/poolgate/poolgate/lab/server"
)

// Target is the database that a drill runs on.
type Target struct {
	db *load.Database
	// origin says where a throwaway database came from, and is empty for the
	// user's own.
	origin string
	server *server.Postgres
}

// Local starts a throwaway PostgreSQL for up to maxConns connections, or uses
// SQLite if none can be started. It clears the process's PG* variables: they
// describe some other server, and pgx would apply them to this one.
func Local(ctx context.Context, maxConns int) (*Target, error) {
	for _, v := range os.Environ() {
		if name, _, _ := strings.Cut(v, "="); strings.HasPrefix(name, "PG") {
			if err := os.Unsetenv(name); err != nil {
				return nil, err
			}
		}
	}
	// A plain pool under overload leaves sessions behind.
	pg, err := server.StartPostgres(ctx, server.Settings{"max_connections": strconv.Itoa(100 + 3*maxConns)})
	switch {
	case err == nil:
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case errors.As(err, new(*server.NotInstalledError)):
		return embedded(ctx, "embedded, since PostgreSQL's server programs are not installed")
	default:
		return embedded(ctx, fmt.Sprintf("embedded, since PostgreSQL did not start (%v)", err))
	}
	t, err := Connect(ctx, pg.DSN())
	if err != nil {
		return nil, errors.Join(err, pg.Close())
	}
	t.server, t.origin = pg, "a throwaway server on "+pg.Addr
	return t, nil
}

// Embedded uses SQLite in a temporary file.
func Embedded(ctx context.Context) (*Target, error) { return embedded(ctx, "embedded") }

func embedded(ctx context.Context, origin string) (*Target, error) {
	db, err := load.OpenSQLite(ctx)
	if err != nil {
		return nil, err
	}
	return &Target{db: db, origin: origin}, nil
}

// Connect reaches the user's PostgreSQL or MySQL, and changes nothing there yet.
func Connect(ctx context.Context, connString string) (*Target, error) {
	config, err := anydb.Parse(connString)
	if err != nil {
		return nil, err
	}
	var db *load.Database
	if config.MySQL != nil {
		db, err = load.OpenMySQL(ctx, config.MySQL)
	} else {
		db, err = load.OpenPostgres(ctx, config.Postgres)
	}
	if err != nil {
		return nil, err
	}
	return &Target{db: db}, nil
}

// Kind returns the kind of database.
func (t *Target) Kind() load.Kind { return t.db.Kind }

// Throwaway reports whether the drill made the database for itself.
func (t *Target) Throwaway() bool { return t.origin != "" }

func (t *Target) String() string {
	if t.Throwaway() {
		return fmt.Sprintf("%s %s, %s", t.db.Kind, t.db.Version, t.origin)
	}
	return printable(fmt.Sprintf("%s %s at %s", t.db.Kind, t.db.Version, t.db.Address))
}

// Close removes the scratch schema, or the whole of a throwaway database.
func (t *Target) Close() error {
	err := t.db.Close()
	if t.server != nil {
		return t.server.Close() // which takes the schema with it in any case
	}
	return err
}

// WritePlan says what the drill would do to the user's server.
func (d Drill) WritePlan(w io.Writer) {
	fmt.Fprintln(w, "\nThe drill will send this load twice, through a plain pool and through poolgate:")
	for _, s := range d.Scenarios {
		fmt.Fprintf(w, "\n  %s: %s for up to %s\n", s.Name, s.DescribePool(), scenario.Duration(s.End()))
		for _, st := range s.Streams {
			fmt.Fprintf(w, "    %s: %s\n", st.Name, st.Describe())
		}
		if slices.ContainsFunc(s.Streams, func(st scenario.Stream) bool {
			return st.Work == scenario.CPU || st.Work == scenario.PointRead || st.Work == scenario.HotRow && st.Key == scenario.AnyKey
		}) {
			fmt.Fprintln(w, "    This one writes 100,000 rows, and can use all of the server's CPU.")
		}
	}
	fmt.Fprintf(w, `
A hold is a statement that sleeps. The drill creates the schema
%s, touches no other, and drops it at the end or on Ctrl-C.

An overloaded plain pool reconnects hundreds of times a second and can leave
more sessions than its size. That can slow or shut out this server's other
clients, so do not run the drill against production.
`, d.Target.db.Schema)
}
