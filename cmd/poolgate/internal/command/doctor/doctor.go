// Package doctor is poolgate doctor, which samples for a few seconds and ranks
// what it finds wrong.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/plan"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// The codes let a script tell a sick system from one that could not be examined.
const exitFindings, exitUnexamined = 1, 2

type exit struct {
	error
	code int
}

func (e exit) ExitCode() int { return e.code }

type options struct {
	sources          inspect.Sources
	sample, tooLong  time.Duration
	planFile         string
	free, perBackend size
	json             bool
}

// size is a flag for bytes.
type size uint64

func (s *size) Type() string   { return "size" }
func (s *size) String() string { return fmt.Sprint(uint64(*s)) }

func (s *size) Set(text string) error {
	n, err := humanize.ParseBytes(text)
	// A bare number is more likely megabytes than bytes, and 1,5 could be 15.
	if err != nil || n < 1024 || strings.Contains(text, ",") || strings.Trim(text, "0123456789. ") == "" {
		return errors.New("want a size with its unit, such as 12MiB or 1.5GB")
	}
	*s = size(n)
	return nil
}

// Command returns poolgate doctor.
func Command() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Find out why connections run short, and whether to raise max_connections",
		Long: `Sample the database, PgBouncer and poolgate instances for a few seconds, and rank
what is wrong, each finding with its evidence and the next step. Any one source
is enough. It changes nothing, and shows no value of any statement.

Exits with 0 if there is nothing above a notice, 1 if there is, and 2 if nothing
could be examined or a source gave no answer and the rest were well.`,
		Example: `  poolgate doctor --dsn "$DATABASE_URL"
  poolgate doctor --dsn "$DATABASE_URL" -a http://wallet:9090/poolgate --plan plan.yaml --free-memory 6GiB`,
		Args: inspect.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			r, err := o.examine(cmd.Context())
			if err == nil {
				err = o.write(cmd.OutOrStdout(), r)
			}
			switch {
			case err != nil && cmd.Context().Err() != nil:
				return err
			case err != nil:
				return exit{err, exitUnexamined}
			case len(r.Findings) > 0 && r.Findings[0].Severity != notice:
				return exit{errors.New(""), exitFindings}
			case r.unanswered != nil:
				return exit{r.unanswered, exitUnexamined}
			}
			return nil
		},
	}
	flags := cmd.Flags()
	o.sources.AddFlags(flags)
	flags.DurationVar(&o.sample, "for", 5*time.Second, "time to sample")
	flags.DurationVar(&o.tooLong, "too-long", 2*time.Second, "age at which a statement, a lock wait or an idle transaction counts")
	flags.StringVar(&o.planFile, "plan", "", "`file` of poolgate plan, to compare the connections with")
	flags.Var(&o.free, "free-memory", "memory available on the database's machine, such as 6GiB")
	flags.Var(&o.perBackend, "backend-memory", "private memory of one backend, such as 12MiB")
	flags.BoolVar(&o.json, "json", false, "print the report as JSON")
	return cmd
}

// report is the outcome. Its JSON is a stable format.
type report struct {
	Version  int        `json:"version"`
	Examined []string   `json:"examined"`
	Findings []*finding `json:"findings"`
	Raise    raise      `json:"raise_max_connections"`
	Unseen   []string   `json:"unseen"`

	unanswered error
}

func (o options) examine(ctx context.Context) (*report, error) {
	if o.sample < time.Second || o.sample > 5*time.Minute {
		return nil, fmt.Errorf("--for is %v; want from 1s to 5m", o.sample)
	}
	if o.tooLong <= 0 {
		return nil, fmt.Errorf("--too-long is %v; want more than zero", o.tooLong)
	}
	checkPlan, err := readPlan(o.planFile)
	if err != nil {
		return nil, err
	}
	sampler, err := o.sources.Open(ctx, "doctor")
	if err != nil {
		return nil, err
	}
	defer sampler.Close()
	window, err := sampler.Collect(ctx, o.sample)
	if err != nil {
		return nil, err
	}
	e := newExam(window, o.tooLong)
	if e.plan, err = checkPlan(e.Server); err != nil {
		return nil, err
	}
	var memory inspect.Memory
	if e.Server != nil {
		memory = sampler.Memory(ctx)
	}
	memory.Free, memory.PerBackend = cmp.Or(uint64(o.free), memory.Free), cmp.Or(uint64(o.perBackend), memory.PerBackend)
	findings := e.findings()
	return &report{
		Version: inspect.FormatVersion, Examined: e.sources(), Findings: findings, Raise: e.mayRaise(findings, memory),
		Unseen: append(append([]string{}, e.Unseen...), e.doubts...), unanswered: e.Unanswered(),
	}, nil
}

// readPlan returns what checks the file against the server's own limits, or
// gives nil if there is no file.
func readPlan(name string) (func(*inspect.Server) (*plan.Report, error), error) {
	if name == "" {
		return func(*inspect.Server) (*plan.Report, error) { return nil, nil }, nil
	}
	data, err := strictyaml.ReadFile(name)
	if err != nil {
		return nil, err
	}
	p, errorf, err := plan.Parse(name, data)
	return func(s *inspect.Server) (*plan.Report, error) {
		if s != nil {
			// A limit on our own role says nothing of the services'.
			p.Database = plan.Database{MaxConnections: s.MaxConnections, Reserved: s.Reserved, Direct: p.Database.Direct}
		} else if p.Database.MaxConnections == 0 {
			return nil, nil
		}
		if err := p.Validate(errorf); err != nil {
			return nil, err
		}
		return new(plan.Check(p)), nil
	}, err
}

func (o options) write(w io.Writer, r *report) error {
	if o.json {
		return inspect.WriteJSON(w, r, "  ")
	}
	var lines []string
	say := func(format string, args ...any) {
		lines = append(lines, adminclient.Printable(fmt.Sprintf(format, args...)))
	}
	list := func(indent string, items []string) {
		for _, item := range inspect.Bullets(items) {
			lines = append(lines, indent+item)
		}
	}
	say("Examined %s.", cmp.Or(strings.Join(r.Examined, "; "), "nothing but a refused login"))
	if len(r.Findings) == 0 {
		say("")
		say("Nothing is wrong in what could be seen.")
	}
	for i, f := range r.Findings {
		say("")
		say("%d. %s: %s", i+1, strings.ToUpper(string(f.Severity)), f.Summary)
		list(" ", f.Evidence)
		say("   Next: %s", f.Next)
	}
	say("")
	say("May I raise max_connections? %s", r.Raise.Summary)
	list("", r.Raise.Reasons)
	for _, fact := range r.Raise.Lacking {
		list("", []string{"Not known: " + fact})
	}
	if len(r.Unseen) > 0 {
		say("")
		say("Could not see:")
		list("", r.Unseen)
	}
	_, err := fmt.Fprintln(w, strings.Join(lines, "\n"))
	return err
}
