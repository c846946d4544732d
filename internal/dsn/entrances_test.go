package dsn_test

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/anydb"
	"github.com/poolgate/poolgate/internal/conns"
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
	postgres, mysql := "postgres://u:SE'C%20RET@/d?host="+url.QueryEscape(nowhere)+"&", "u:SE'C RET@unix("+nowhere+"/socket)/d?"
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
	for driver, good := range map[string]string{"pgx": postgres, "postgres": postgres, "mysql": mysql} {
		entrances = append(entrances, entrance{"sqlgate.Open " + driver, good, func(text string, cfg poolgate.Config) (pool, error) {
			return sqlgate.Open(driver, text, cfg)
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
