// Package canary tries a config on some instances, compares them with the
// rest, and then adopts it everywhere or rolls it back.
package canary

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

// Plan describes a canary.
type Plan struct {
	Text string
	// Share is the part of the instances that get the text, from 0 to 1. At
	// least one does, and at least one does not.
	Share float64
	// For is how long the trial lasts. A third as long goes before it, to see how
	// the groups differ anyway.
	For time.Duration
	By  config.Author
	// Progress, if set, is told of each stage.
	Progress func(string)
}

// Verdict is how a canary ended.
type Verdict string

// The verdicts. All but Adopted mean that the config was rolled back.
const (
	Adopted      Verdict = "adopted"
	Worse        Verdict = "worse"
	Inconclusive Verdict = "inconclusive"
)

// Outcome is the result of a canary.
type Outcome struct {
	Verdict     Verdict      `json:"verdict"`
	Why         string       `json:"why"`
	Version     string       `json:"version"`
	Canaries    []string     `json:"canaries"`
	Comparisons []Comparison `json:"comparisons"`
	// Last is how each instance took the adoption or the rollback.
	Last []adminclient.Result[adminapi.Change] `json:"-"`
}

const (
	baselineSteps, trialSteps = 10, 30
	// Fewer calls than this say nothing about one in a hundred.
	fewestCalls = 200
	// A canary may miss this many polls in a row.
	missesAllowed = 2
	// The trial is renewed at each step for this much longer than three steps, so
	// it rolls back by itself soon after this process is gone.
	renewalSlack = 30 * time.Second
)

type instance struct {
	canary bool
	name   string
	last   *adminapi.Status // nil after a missed poll
	misses int
}

type run struct {
	Plan
	clients   []*adminclient.Client
	canaries  []*adminclient.Client
	instances map[*adminclient.Client]*instance
	outcome   Outcome
}

// Run returns an error only if it has changed nothing. If ctx ends during the
// trial, it rolls back and reports [Inconclusive].
func Run(ctx context.Context, clients []*adminclient.Client, plan Plan) (Outcome, error) {
	r := &run{Plan: plan, clients: clients, instances: map[*adminclient.Client]*instance{}}
	if err := r.choose(ctx); err != nil {
		return Outcome{}, err
	}
	r.say("measuring %d instances for %v as they are", len(clients), (r.pace() * baselineSteps).Round(time.Second))
	var baseline []step
	for range baselineSteps {
		s, err := r.step(ctx)
		if err != nil {
			return Outcome{}, err
		}
		baseline = append(baseline, s)
	}

	r.outcome.Verdict, r.outcome.Why = r.try(ctx, baseline)
	ctx = context.WithoutCancel(ctx)
	if r.outcome.Verdict == Adopted {
		r.outcome.Last = r.apply(ctx, clients, 0)
	} else {
		r.outcome.Last = r.rollBack(ctx)
	}
	return r.outcome, nil
}

func (r *run) pace() time.Duration { return r.For / trialSteps }

func (r *run) say(format string, args ...any) {
	if r.Progress != nil {
		r.Progress(fmt.Sprintf(format, args...))
	}
}

// choose picks canaries by a hash of their names, so that the same ones are
// picked every time, in whatever order they are listed.
func (r *run) choose(ctx context.Context) error {
	if len(r.clients) < 2 {
		return errors.New("a canary needs at least two instances, to have something to compare with")
	}
	seen := map[string]string{}
	for _, result := range adminclient.Each(ctx, r.clients, (*adminclient.Client).Status) {
		s, name := &result.Value, result.Client.Name
		process := s.Instance + s.Started.String()
		switch {
		case result.Err != nil:
			return fmt.Errorf("%s: %w", name, result.Err)
		case !s.CanChange:
			return fmt.Errorf("%s: this access is read-only", name)
		case s.Config.Trial != nil:
			return fmt.Errorf("%s: version %s is already on trial for %s", name, s.Config.Trial.ID, s.Config.Trial.Owner)
		case seen[process] != "":
			return fmt.Errorf("%s and %s are the same instance", seen[process], name)
		}
		seen[process] = name
		r.instances[result.Client] = &instance{name: s.Instance, last: s}
	}
	order := slices.SortedFunc(slices.Values(r.clients), func(a, b *adminclient.Client) int {
		x, y := sha256.Sum256([]byte(r.instances[a].name)), sha256.Sum256([]byte(r.instances[b].name))
		return cmp.Or(bytes.Compare(x[:], y[:]), cmp.Compare(a.Name, b.Name))
	})
	n := int(math.Round(r.Share * float64(len(order))))
	r.canaries = order[:min(max(n, 1), len(order)-1)]
	for _, c := range r.canaries {
		r.instances[c].canary = true
		r.outcome.Canaries = append(r.outcome.Canaries, c.Name)
	}
	return nil
}

// step waits for one interval and returns what happened in it. The error says
// why the canaries can no longer be judged.
func (r *run) step(ctx context.Context) (step, error) {
	select {
	case <-ctx.Done():
		return step{}, ctx.Err()
	case <-time.After(r.pace()):
	}
	var s step
	for _, result := range adminclient.Each(ctx, r.clients, (*adminclient.Client).Status) {
		in, now, group := r.instances[result.Client], &result.Value, &s.rest
		if in.canary {
			group = &s.canaries
		}
		if result.Err != nil {
			if in.last, in.misses = nil, in.misses+1; in.canary && in.misses > missesAllowed {
				return s, fmt.Errorf("%s stopped answering: %w", result.Client.Name, result.Err)
			}
			continue
		}
		if trial := now.Config.Trial; in.canary && r.outcome.Version != "" && (trial == nil || trial.ID != r.outcome.Version) {
			return s, fmt.Errorf("%s is no longer on trial: it restarted, or its config was changed", result.Client.Name)
		}
		if in.last != nil && in.last.Started.Equal(now.Started) {
			group.addSince(now, in.last)
		}
		in.last, in.misses = now, 0
	}
	return s, ctx.Err()
}

func (r *run) try(ctx context.Context, baseline []step) (Verdict, string) {
	lease := 3*r.pace() + renewalSlack
	for _, result := range r.apply(ctx, r.canaries, lease) {
		if result.Err != nil {
			return Inconclusive, fmt.Sprintf("%s did not take the config: %v", result.Client.Name, result.Err)
		}
		r.outcome.Version = result.Value.ID
	}
	r.say("trying version %s on %v for %v", r.outcome.Version, r.outcome.Canaries, r.For)
	var trial []step
	for len(trial) < trialSteps {
		s, err := r.step(ctx)
		if err != nil {
			return Inconclusive, err.Error()
		}
		trial = append(trial, s)
		r.outcome.Comparisons = judge(baseline, trial, len(trial) == trialSteps)
		for _, c := range r.outcome.Comparisons {
			if c.Worse {
				return Worse, fmt.Sprintf("%s: %s on the canaries against %s on the rest", c.Measure, c.Canaries, c.Rest)
			}
		}
		r.apply(ctx, r.canaries, lease) // a canary that fails to renew shows at the next step
	}
	if total := totalOf(trial); min(total.canaries.calls, total.rest.calls) < fewestCalls {
		return Inconclusive, fmt.Sprintf("too little traffic to judge: %d calls on the canaries and %d on the rest; want %d on each",
			total.canaries.calls, total.rest.calls, fewestCalls)
	}
	return Adopted, "the canaries were no worse than the rest"
}

func (r *run) apply(ctx context.Context, clients []*adminclient.Client, trial time.Duration) []adminclient.Result[adminapi.Change] {
	return adminclient.Each(ctx, clients, adminclient.Apply(adminapi.ConfigRequest{Text: r.Text, Trial: adminapi.SecondsOf(trial), Author: r.By}))
}

func (r *run) rollBack(ctx context.Context) []adminclient.Result[adminapi.Change] {
	by := config.Author{Owner: r.By.Owner, Reason: fmt.Sprintf("canary: %.100s", r.outcome.Why)}
	return adminclient.Each(ctx, r.canaries, adminclient.EndTrial(by))
}
