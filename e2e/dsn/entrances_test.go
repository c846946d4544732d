package dsn_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/conns"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/anydb"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/sqlgate"
)

type pool interface {
	DB() *sql.DB
	Gate() *poolgate.Gate
	Shutdown(context.Context) error
}

func TestEveryEntranceRefusesBadStringsAndQuotesNoPassword(t *testing.T) {
	nowhere := t.TempDir()
	postgres, my := "postgres://u:SE'C%20RET@/d?host="+url.QueryEscape(nowhere)+"&", "u:SE'C RET@unix("+nowhere+"/socket)/d?"
	type entrance struct {
		name, good string
		open       func(text string, cfg poolgate.Config) (pool, error)
	}
	entrances := []entrance{
		{"pgxgate.Open", postgres, func(text string, cfg poolgate.Config) (pool, error) { return pgxgate.Open(t.Context(), text, cfg) }},
		{"pgxgate.New2", postgres, func(text string, cfg poolgate.Config) (pool, error) {
			return pgxgate.New2(t.Context(), text, pgxpool.Options{}, cfg)
		}},
	}
	for name, good := range map[string]string{"pgx": postgres, "postgres": postgres, "mysql": my} {
		entrances = append(entrances, entrance{"sqlgate.Open " + name, good, func(text string, cfg poolgate.Config) (pool, error) {
			return sqlgate.Open(name, text, cfg)
		}})
	}
	// Some drivers read their string only when they dial.
	use := func(e entrance, text, control string) error {
		p, err := e.open(text, poolgate.Config{MaxConns: 1, Logger: slog.New(slog.DiscardHandler), Conns: poolgate.ConnConfig{ControlDSN: control}})
		if err != nil {
			return err
		}
		defer func() { _ = p.Shutdown(t.Context()) }() // it has no holders
		db := p.DB()
		if control != "" {
			if db, err = conns.Control(p.Gate()); err != nil {
				return err
			}
		}
		return db.PingContext(t.Context())
	}
	for _, e := range entrances {
		for text, want := range map[string]string{
			e.good + "a=" + strings.Repeat("b", 64<<10):  "at most 65536",
			e.good + "connect_timeout=soon&timeout=soon": "timeout|soon",
		} {
			_, command := anydb.Parse(text)
			for way, err := range map[string]error{"DSN": use(e, text, ""), "ControlDSN": use(e, e.good, text), "--dsn": command} {
				if got := fmt.Sprint(err); !regexp.MustCompile(want).MatchString(got) || strings.Contains(got, "RET") {
					t.Errorf("%s, %s: got %.300s; want %q and no password", e.name, way, got, want)
				}
			}
		}
	}
}

func answers(t *testing.T, p pool, err error, query, want string) {
	t.Helper()
	Must(t, err)
	var got string
	if err := errors.Join(p.DB().QueryRowContext(t.Context(), query).Scan(&got), p.Shutdown(t.Context())); err != nil || got != want {
		t.Errorf("%s: got %q, %v; want %q", query, got, err, want)
	}
}

func TestUnusualStringsReachPostgres(t *testing.T) {
	const query, name = "show application_name", "a@b:1/c"
	text := testdb.Postgres(t).DSN() + "&application_name=" + name
	config, err := pgx.ParseConfig(text)
	Must(t, err)
	registered := stdlib.RegisterConnConfig(config)
	defer stdlib.UnregisterConnConfig(registered)
	for _, c := range [][2]string{{"pgx", registered}, {"pgx/v5", registered}, {"pgx", text}, {"postgres", text}} {
		p, err := sqlgate.Open(c[0], c[1], poolgate.Config{Conns: poolgate.ConnConfig{ControlDSN: c[1]}})
		answers(t, p, err, query, name)
	}
	p, err := pgxgate.Open(t.Context(), text, poolgate.Config{})
	answers(t, p, err, query, name)
	p, err = pgxgate.New2(t.Context(), text, pgxpool.Options{}, poolgate.Config{})
	answers(t, p, err, query, name)
}

func TestABadStringFailsWhereItDoesWithoutTheGate(t *testing.T) {
	host := "host=" + t.TempDir()
	for _, c := range [][2]string{
		{"pgx", host + " password='SEC RET' connect_timeout=soon"},
		{"pgx", host + " password='SECRET"},
		{"pgx", "postgres://u:SECRET@127.0.0.1:port/d"},
		{"postgres", host + " password=SEC RET"},
		{"postgres", "postgres://u:SECRET@127.0.0.1/100%"},
		{"postgres", "postgres://u:SEC/RET@127.0.0.1/d"},
		{"mysql", "u:SECRET@tcp(127.0.0.1:1)"},
		{"mysql", "u:SECRET@tcp(127.0.0.1:1/d"},
	} {
		bare, want := sql.Open(c[0], c[1])
		p, got := sqlgate.Open(c[0], c[1], poolgate.Config{Logger: slog.New(slog.DiscardHandler)})
		if (got == nil) != (want == nil) {
			t.Fatalf("%q: Open returned %v; want %v", c, got, want)
		}
		if got == nil {
			got, want = p.DB().PingContext(t.Context()), bare.PingContext(t.Context())
			OK(t, errors.Join(p.Close(), bare.Close()))
		} else if !errors.Is(got, want) {
			t.Errorf("%q: %v does not wrap %v", c, got, want)
		}
		cause, wrapped := errors.AsType[*pgconn.ParseConfigError](got)
		if _, should := errors.AsType[*pgconn.ParseConfigError](want); got == nil || wrapped != should || strings.Contains(fmt.Sprintf("%v %#v", got, cause), "RET") {
			t.Errorf("%q: got %v; want the like of %v, with no password", c, got, want)
		}
	}
}

// opener records what is done to it, and is its own connector.
type opener struct{ calls []string }

var errOpener = errors.New("opener: refused")

func (*opener) Open(string) (driver.Conn, error)             { return nil, errOpener }
func (*opener) Connect(context.Context) (driver.Conn, error) { return nil, errOpener }
func (o *opener) Driver() driver.Driver                      { return o }

func (o *opener) Close() error {
	o.calls = append(o.calls, "closed")
	return nil
}

func (o *opener) OpenConnector(text string) (driver.Connector, error) {
	if o.calls = append(o.calls, text); text == "bad" {
		return nil, errOpener
	}
	return o, nil
}

func TestOpenAsksTheDriverForOneConnector(t *testing.T) {
	o, name := &opener{}, fmt.Sprint("opener", len(sql.Drivers()))
	sql.Register(name, o)
	_, err := sqlgate.Open(name, "bad", poolgate.Config{})
	Is(t, err, errOpener)
	p, err := sqlgate.Open(name, " 'good' ", poolgate.Config{})
	Must(t, err)
	if err, want := p.Close(), []string{"bad", " 'good' ", "closed"}; err != nil || !slices.Equal(o.calls, want) {
		t.Errorf("the driver saw %q, %v; want %q", o.calls, err, want)
	}
}
