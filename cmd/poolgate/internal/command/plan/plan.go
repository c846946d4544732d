// Package plan is the subcommand that checks a connection budget on paper.
package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/plan"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
	"github.com/poolgate/poolgate/lab/anydb"
)

const connectTimeout = 15 * time.Second

// exit is an error with its own exit code.
type exit struct {
	error
	code int
}

func (e exit) ExitCode() int { return e.code }
func (e exit) Unwrap() error { return e.error }

// The codes let a pipeline tell a plan that does not fit from one that could not be checked.
var errNoFit = exit{errors.New(""), 1}

func unchecked(err error) error { return exit{err, 2} }

// setting is a flag that stands for a field of the plan file.
type setting struct{ flag, field, kind, usage string }

// Each field is a path in the file. Flags describe the first and only service.
var settings = []setting{
	{"max-connections", "database.max_connections", "n", "the server's limit"},
	{"reserved", "database.reserved", "n", "how many of those are reserved (default 3)"},
	{"direct", "database.direct", "n", "connections of other clients"},
	{"headroom", "headroom", "n|n%", "connections that must stay free (default 10%)"},
	{"instances", ofService + "instances", "n", "instances that normally run"},
	{"autoscale-max", ofService + "autoscale_max", "n", "the most that an autoscaler asks for"},
	{"surge", ofService + "surge", "n|n%", "instances that a rollout adds"},
	{"terminating", ofService + "terminating", "n|n%", "instances still shutting down meanwhile"},
	{"pool", ofService + "pool", "n", "MaxConns of each instance"},
	{"listeners", ofService + "listeners", "n", "hijacked connections of each instance, as for LISTEN"},
	{"migrations", "allowances.migrations", "n", "connections set aside for migrations"},
	{"monitoring", "allowances.monitoring", "n", "connections set aside for monitoring"},
	{"failover", "allowances.failover", "n", "connections set aside for a failover"},
	{"hold", ofService + "hold", "duration", "mean time that a call keeps a connection"},
	{"rate", ofService + "rate", "n", "calls a second, over all instances"},
	{"retry-share", ofService + "retry_share", "n%", "repeats to expect, on top of the rate"},
	{"wait", ofService + "wait", "duration", "99th percentile of the wait to aim for"},
	{"deadline", ofService + "deadline", "duration", "a call's deadline, to be split"},
	{"health-every", ofService + "health_every", "duration", "interval of health checks that use the database"},
	{"health-probers", ofService + "health_probers", "n", "how many systems make them (default 1)"},
}

const ofService = "services.0."

type options struct {
	dsn             string
	json, noControl bool
	attempts        []int
}

// Command returns the subcommand.
func Command() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "plan [FILE]",
		Short: "Check that all instances' pools fit the database, and size them",
		Long: `Check that the pools of all instances fit the database at the peak of a rollout,
and propose sizes that do. Describe one service with flags, or several and a
pooler in a YAML file ("-" is standard input).

Exits with 0 if the plan fits, 1 if it does not, and 2 if it cannot be checked.`,
		Example: `  poolgate plan --max-connections 300 --instances 6 --surge 2 --pool 60
  POOLGATE_DSN=$DATABASE_URL poolgate plan --instances 6 --surge 25% --pool 60
  poolgate plan plan.yaml --json`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			p, err := o.read(cmd, args)
			if err != nil {
				return unchecked(err)
			}
			report := plan.Check(p)
			if err := o.write(cmd.OutOrStdout(), report); err != nil {
				return unchecked(err)
			}
			if !report.Fits {
				return errNoFit
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	for _, s := range settings {
		flags.Var(&text{kind: s.kind}, s.flag, s.usage)
	}
	flags.IntSliceVar(&o.attempts, "attempts", nil, "most attempts of each layer that retries, such as 2,3")
	flags.BoolVar(&o.noControl, "no-control", false, "the service has no poolgate control connection")
	flags.StringVar(&o.dsn, "dsn", "", "read the limits from this PostgreSQL or MySQL server (default $POOLGATE_DSN, if no limit is given)")
	flags.BoolVar(&o.json, "json", false, "print the report as JSON")
	return cmd
}

// text keeps a flag as typed, to be read by the same rules as the file.
type text struct{ value, kind string }

func (t *text) String() string         { return t.value }
func (t *text) Type() string           { return t.kind }
func (t *text) Set(value string) error { t.value = value; return nil }

// read lays the server's limits over the file, and the flags over both.
func (o options) read(cmd *cobra.Command, args []string) (plan.Plan, error) {
	flags := cmd.Flags()
	p := plan.New()
	var fileErrorf plan.Errorf
	switch {
	case len(args) > 0:
		var err error
		if p, fileErrorf, err = readFile(args[0], cmd.InOrStdin()); err != nil {
			return p, err
		}
	case flags.NFlag() == 0:
		return p, errors.New("give a plan file, or flags such as --max-connections 300 --instances 6 --surge 2 --pool 60")
	}
	// The variable never changes the verdict on a plan that states its limit.
	ask, dsn := flags.Changed("dsn"), o.dsn
	if !ask && p.Database.MaxConnections == 0 && !flags.Changed("max-connections") {
		dsn = os.Getenv("POOLGATE_DSN")
		ask = dsn != ""
	}
	if ask {
		limits, err := readLimits(cmd.Context(), dsn)
		if err != nil {
			return p, err
		}
		limits.Direct, limits.UserLimit = p.Database.Direct, cmp.Or(limits.UserLimit, p.Database.UserLimit)
		p.Database = limits
	}
	if err := o.applyFlags(flags, &p, len(args) > 0); err != nil {
		return p, err
	}
	return p, p.Validate(func(path []string, format string, args ...any) error {
		field := strings.Join(path, ".")
		if i := slices.IndexFunc(settings, func(s setting) bool { return s.field == field }); i >= 0 {
			field = settings[i].flag
		}
		if field = strings.TrimPrefix(field, ofService); fileErrorf != nil && !flags.Changed(field) {
			return fileErrorf(path, format, args...)
		}
		return fmt.Errorf("--%s %s", field, fmt.Sprintf(format, args...))
	})
}

func (o options) applyFlags(flags *pflag.FlagSet, p *plan.Plan, hasFile bool) error {
	service := plan.Service{Attempts: o.attempts, Control: new(!o.noControl)}
	serviceFlags := []string{"attempts", "no-control"}
	var errs []error
	for _, s := range settings {
		if !flags.Changed(s.flag) {
			continue
		}
		var err error
		field, isService := strings.CutPrefix(s.field, ofService)
		if value, path := flags.Lookup(s.flag).Value.String(), strings.Split(field, "."); isService {
			serviceFlags, err = append(serviceFlags, s.flag), strictyaml.Set(&service, path, value)
		} else {
			err = strictyaml.Set(p, path, value)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("--%s %w", s.flag, err))
		}
	}
	if !hasFile {
		p.Services = []plan.Service{service}
	} else if i := slices.IndexFunc(serviceFlags, flags.Changed); i >= 0 {
		return fmt.Errorf("--%s describes a service; with a plan file, set it there", serviceFlags[i])
	}
	return errors.Join(errs...)
}

func readFile(name string, stdin io.Reader) (plan.Plan, plan.Errorf, error) {
	var data []byte
	var err error
	if name == "-" {
		name = "standard input"
		data, err = strictyaml.Read(name, stdin)
	} else {
		data, err = strictyaml.ReadFile(name)
	}
	if err != nil {
		return plan.Plan{}, nil, err
	}
	return plan.Parse(name, data)
}

func readLimits(ctx context.Context, dsn string) (plan.Database, error) {
	if strings.TrimSpace(dsn) == "" {
		return plan.Database{}, errors.New("--dsn is empty; give a connection string, or --max-connections")
	}
	db, err := anydb.Open(dsn)
	if err != nil {
		return plan.Database{}, err
	}
	defer db.Close()
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	return plan.ReadLimits(ctx, db)
}

func (o options) write(w io.Writer, report plan.Report) error {
	if o.json {
		return inspect.WriteJSON(w, report, "  ")
	}
	_, err := io.WriteString(w, report.String())
	return err
}
