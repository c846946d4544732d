package inspect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/lab/anydb"
)

const defaultTimeout = 2 * time.Second

// Sources says where to look. There is no default but $POOLGATE_DSN and
// $POOLGATE_ADMIN.
type Sources struct {
	DSN      string
	Consoles []string
	Targets  adminclient.Targets
	Timeout  time.Duration
}

// AddFlags defines the flags that top, doctor and incident share.
func (s *Sources) AddFlags(flags *pflag.FlagSet) {
	flags.SortFlags = false
	flags.StringVar(&s.DSN, "dsn", "", "connection `string` of the PostgreSQL or MySQL server, best not through a pooler (default $POOLGATE_DSN)")
	s.DSN = os.Getenv("POOLGATE_DSN") // not the flag's default, which the help would print
	flags.StringArrayVar(&s.Consoles, "pgbouncer", nil, "connection `string` of a PgBouncer, as one of its stats_users; repeat it for several")
	flags.DurationVar(&s.Timeout, "timeout", defaultTimeout, "time for each login and query")
	s.Targets.AddFlags(flags)
}

// NoArgs is for the commands that have those flags. It does not quote the
// argument, which is likely a connection string.
func NoArgs(_ *cobra.Command, args []string) error {
	if len(args) > 0 {
		return errors.New("it takes only flags; give a connection string with --dsn")
	}
	return nil
}

// Open checks the sources, and connects to none yet. name is the command's, as
// the server is to show it.
func (s Sources) Open(ctx context.Context, name string) (*Sampler, error) {
	timeout := cmp.Or(s.Timeout, defaultTimeout)
	if timeout < time.Millisecond || timeout > time.Hour {
		return nil, fmt.Errorf("--timeout is %v; want from 1ms to 1h", timeout)
	}
	clients, err := s.Targets.Clients(ctx)
	if err != nil {
		return nil, err
	}
	sampler := &Sampler{clients: clients}
	for _, text := range s.Consoles {
		if strings.TrimSpace(text) == "" {
			return nil, errors.New("--pgbouncer is empty")
		}
		config, err := anydb.Parse(text)
		if err != nil {
			return nil, fmt.Errorf("--pgbouncer: %w", err)
		}
		if config.Postgres == nil {
			return nil, errors.New("--pgbouncer wants a PostgreSQL connection string")
		}
		config.Postgres.ConnConfig.Database = consoleDatabase
		sampler.consoles = append(sampler.consoles, newPgSession(config.Postgres, name, timeout))
	}
	if strings.TrimSpace(s.DSN) != "" {
		switch config, err := anydb.Parse(s.DSN); {
		case err != nil:
			return nil, fmt.Errorf("--dsn: %w", err)
		case config.MySQL != nil:
			if sampler.db, err = newMySQL(config.MySQL, timeout); err != nil {
				return nil, err
			}
		case config.Postgres.ConnConfig.Database == consoleDatabase:
			sampler.consoles = append(sampler.consoles, newPgSession(config.Postgres, name, timeout))
		default:
			sampler.db = &postgres{pgSession: newPgSession(config.Postgres, name, timeout)}
		}
	}
	if sampler.db == nil && len(sampler.consoles)+len(clients) == 0 {
		return nil, errors.New("say where to look: --dsn postgres://user@host/database or mysql://user@host, --pgbouncer or --admin")
	}
	return sampler, nil
}
