// Package incident is poolgate incident, which walks the steps that stop a
// connection storm and then checks that they worked.
package incident

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/config"
)

type options struct {
	sources               inspect.Sources
	by                    config.Author
	lasts, sample, verify time.Duration
	idleFor, p99          time.Duration
	filter                inspect.Filter
	allDatabases          bool
	cap                   int
	pause                 []string
	cancel, terminate     []string
	apply, undo, publish  bool
	json                  bool
}

// Command returns poolgate incident.
func Command() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "incident",
		Short: "Stop a connection storm step by step, and verify the recovery",
		Long: `Freeze retries, confirm the admin path, cap low-priority classes, pause batch work
and migrations, show the root blockers, stop the chosen ones, and verify.

It prints its plan, and acts only with --apply or when you confirm at a terminal.
Its limits are overrides that expire. No statement is stopped unless you choose
it: by a reference such as 4711@0c1f5e77a2b9, by a root blocker's id, or as one of
roots, migrations, idle, idle-in-tx and all. Those groups keep to the database of
--dsn. A backend that has moved on by then is left alone.

Exits with 1 if a source gave no answer, or if an action or a check failed.`,
		Example: `  poolgate incident --dsn "$ADMIN_URL" -a wallet.internal:9090/poolgate --every-address
  poolgate incident --dsn "$ADMIN_URL" -a http://wallet:9090/poolgate --terminate roots --apply -m "checkout is down"
  poolgate incident --dsn "$ADMIN_URL" --terminate idle --user reports --idle-for 1m`,
		Args: inspect.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var keyboard io.Reader
			if f, ok := cmd.InOrStdin().(*os.File); ok && term.IsTerminal(int(f.Fd())) {
				keyboard = f
			}
			return o.run(cmd.Context(), keyboard, cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	o.sources.AddFlags(flags)
	flags.BoolVar(&o.apply, "apply", false, "carry out the plan without asking")
	flags.StringSliceVar(&o.cancel, "cancel", nil, "`backends` whose running statement to cancel")
	flags.StringSliceVar(&o.terminate, "terminate", nil, "`backends` whose session to end, which rolls its transaction back")
	flags.StringArrayVar(&o.filter.Databases, "database", nil, "act in the database of this `name`; repeat it for several (default: that of --dsn)")
	flags.BoolVar(&o.allDatabases, "all-databases", false, "act in every database of the server")
	flags.StringArrayVar(&o.filter.Users, "user", nil, "keep a group to the sessions of this user `name`")
	flags.StringArrayVar(&o.filter.Applications, "application", nil, "keep a group to the sessions with this application `name` (PostgreSQL)")
	flags.StringArrayVar(&o.filter.Clients, "client", nil, "keep a group to the sessions from this `host`")
	flags.DurationVar(&o.idleFor, "idle-for", 5*time.Second, "how long a session must have been idle for idle and idle-in-tx")
	flags.StringSliceVar(&o.pause, "pause", nil, "`classes` to pause (default: batch, and migration or migrations where defined)")
	flags.IntVar(&o.cap, "cap", 0, "`connections` for each class below default (default: a tenth of the pool)")
	flags.DurationVar(&o.lasts, "for", 15*time.Minute, "time after which the overrides expire")
	flags.StringVar(&o.by.Owner, "owner", "", "who is to be asked about them (default $POOLGATE_OWNER, or your user name)")
	flags.StringVarP(&o.by.Reason, "reason", "m", "incident", "why, for the instances' logs")
	flags.BoolVar(&o.publish, "publish", false, "also send them through the fleet's store, to every member and those that start later")
	flags.DurationVar(&o.sample, "sample", 2*time.Second, "length of each measurement")
	flags.DurationVar(&o.verify, "verify", 30*time.Second, "time to wait for a recovery")
	flags.DurationVar(&o.p99, "p99", time.Second, "99th percentile of a call's wait and hold that counts as recovered")
	flags.BoolVar(&o.undo, "undo", false, "plan to clear the overrides of earlier runs instead")
	flags.BoolVar(&o.json, "json", false, "print the plan and its results as JSON, and ask nothing")
	cmd.MarkFlagsMutuallyExclusive("undo", "cancel")
	cmd.MarkFlagsMutuallyExclusive("undo", "terminate")
	cmd.MarkFlagsMutuallyExclusive("database", "all-databases")
	return cmd
}

func (o *options) validate() error {
	o.by.Owner = adminclient.Owner(o.by.Owner)
	switch {
	case o.lasts < time.Second || o.lasts > config.MaxDuration:
		return fmt.Errorf("--for is %v; want from 1s to %v", o.lasts, config.MaxDuration)
	case o.sample < time.Second || o.sample > time.Minute:
		return fmt.Errorf("--sample is %v; want from 1s to 1m", o.sample)
	case o.verify < 0:
		return fmt.Errorf("--verify is %v; want zero or more", o.verify)
	case o.idleFor < inspect.LeastIdle.Duration():
		return fmt.Errorf("--idle-for is %v; want %v or more", o.idleFor, inspect.LeastIdle)
	case o.p99 <= 0:
		return fmt.Errorf("--p99 is %v; want more than zero", o.p99)
	case o.cap < 0:
		return fmt.Errorf("--cap is %d; want 1 or more", o.cap)
	case o.by.Owner == "":
		return errors.New("give your name with --owner")
	}
	return config.Override{Kind: config.FreezeRetries, Author: o.by, Expires: time.Now()}.Validate()
}

// report is the plan and what came of it. Its JSON is a stable format.
type report struct {
	Version int     `json:"version"`
	Steps   []*step `json:"steps"`
	Applied bool    `json:"applied"`
	// Checks is empty until the plan is applied.
	Checks []check  `json:"checks"`
	Unseen []string `json:"unseen"`
}

type step struct {
	Title   string    `json:"title"`
	Actions []*action `json:"actions,omitempty"`
	Notes   []string  `json:"notes,omitempty"`
}

func (s *step) note(format string, args ...any) {
	s.Notes = append(s.Notes, fmt.Sprintf(format, args...))
}

// The results of an action.
const (
	planned = "planned"
	done    = "done"
	skipped = "skipped"
	failed  = "failed"
)

type action struct {
	What   string `json:"what"`
	Result string `json:"result"`
	Error  string `json:"error,omitempty"`

	do func(context.Context) error
}

// console prints the walk as it goes, and asks its questions.
type console struct {
	out      io.Writer
	keyboard *bufio.Reader // nil if nobody is there to ask
}

func (c console) say(format string, args ...any) {
	fmt.Fprintln(c.out, adminclient.Printable(fmt.Sprintf(format, args...)))
}

// confirm takes anything but a yes, and the end of ctx, for a no.
func (c console) confirm(ctx context.Context, question string) bool {
	fmt.Fprint(c.out, adminclient.Printable(question), " [y/N] ")
	answer := make(chan string, 1)
	go func() {
		line, _ := c.keyboard.ReadString('\n') // a read that fails is a no
		answer <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case <-ctx.Done():
		return false
	case word := <-answer:
		return word == "y" || word == "yes"
	}
}

func (c console) showPlan(r *report) {
	for i, s := range r.Steps {
		c.say("%d. %s", i+1, s.Title)
		for _, a := range s.Actions {
			c.say("   > %s", a.What)
		}
		for _, note := range s.Notes {
			c.say("   %s", note)
		}
	}
	for _, unseen := range r.Unseen {
		c.say("Could not see %s", unseen)
	}
	c.say("")
}

func (o options) run(ctx context.Context, keyboard io.Reader, out io.Writer) error {
	if err := o.validate(); err != nil {
		return err
	}
	sampler, err := o.sources.Open(ctx, "incident")
	if err != nil {
		return err
	}
	defer sampler.Close()
	before, err := o.look(ctx, sampler)
	if err != nil {
		return err
	}
	w := &walk{options: o, sampler: sampler, before: before, memory: sampler.Memory(ctx), Snapshot: before.Last()}
	if err := w.plan(); err != nil {
		return err
	}
	c := console{out: out}
	if o.json {
		c.out = io.Discard
	} else if keyboard != nil && !o.apply {
		c.keyboard = bufio.NewReader(keyboard)
	}
	c.showPlan(&w.report)
	if c.keyboard != nil {
		if err := w.offerRemedies(ctx, c); err != nil {
			return err
		}
	}
	switch actions := w.actions(); {
	case o.apply || c.keyboard != nil && len(actions) > 0 && c.confirm(ctx, "Carry out "+inspect.Count(len(actions), "action")+"?"):
		err = w.carryOut(ctx, c)
	case len(actions) > 0:
		c.say("Nothing was changed. Add --apply to carry out the lines marked >.")
	default:
		c.say("Nothing was changed, and the plan has no action.")
	}
	if !w.report.Applied {
		err = w.Unanswered()
	}
	if o.json {
		err = errors.Join(err, inspect.WriteJSON(out, w.report, "  "))
	}
	return err
}

// look measures a second time if roots are to be stopped and none showed: a gate
// can keep their waiters off the server for all of one measurement.
func (o options) look(ctx context.Context, sampler *inspect.Sampler) (inspect.Window, error) {
	window, err := sampler.Collect(ctx, o.sample)
	wanted := slices.ContainsFunc(slices.Concat(o.cancel, o.terminate), func(word string) bool { return choice(word) == chooseRoots })
	if err != nil || !wanted || slices.ContainsFunc(window.Roots(), isStuck) {
		return window, err
	}
	more, err := sampler.Collect(ctx, o.sample)
	return append(window, more...), err
}

func (w *walk) actions() (all []*action) {
	for _, s := range w.report.Steps {
		all = append(all, s.Actions...)
	}
	return all
}

// carryOut goes on past a failure: each step helps without the others.
func (w *walk) carryOut(ctx context.Context, c console) error {
	w.report.Applied = true
	failures := 0
	for _, a := range w.actions() {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		a.Result = done
		if err := a.do(ctx); errors.Is(err, inspect.ErrMovedOn) {
			a.Result, a.Error = skipped, err.Error()
		} else if err != nil {
			a.Result, a.Error = failed, err.Error()
			failures++
		}
		c.say("%-8s %s", a.Result, a.What)
		for line := range strings.Lines(a.Error) {
			c.say("         %s", strings.TrimSpace(line))
		}
	}
	var problems []string
	if failures > 0 {
		problems = append(problems, inspect.Count(failures, "action")+" failed")
	}
	if err := w.Unanswered(); err != nil {
		problems = append(problems, err.Error()+", and got no change")
	}
	if !w.undo {
		recovered, err := w.awaitRecovery(ctx, c)
		if err != nil {
			return err
		}
		if !recovered {
			problems = append(problems, "the service has not recovered; poolgate doctor ranks what is left")
		}
	}
	if len(problems) > 0 {
		return errors.New(strings.Join(problems, "; "))
	}
	return nil
}
