package admin_test

import (
	"context"
	"slices"
	"sync"
	"testing"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/stage"
)

// memoryFleet carries overrides between the managers of one process.
type memoryFleet struct {
	members  []config.FleetMember
	managers []*config.Manager

	mu        sync.Mutex
	overrides []config.Override
}

func newFleet(members []config.FleetMember, managers ...*config.Manager) {
	f := &memoryFleet{members: members, managers: managers}
	for _, m := range managers {
		m.SetFleet(f)
	}
}

func (f *memoryFleet) Status() config.FleetStatus {
	return config.FleetStatus{Name: "shop", Budget: 300, Members: f.members}
}

func (f *memoryFleet) Publish(_ context.Context, o config.Override) error { return f.replace(o.ID, o) }
func (f *memoryFleet) Withdraw(_ context.Context, id string) error        { return f.replace(id) }

func (f *memoryFleet) replace(id string, with ...config.Override) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.overrides = append(slices.DeleteFunc(f.overrides, func(o config.Override) bool { return o.ID == id }), with...)
	for _, m := range f.managers {
		m.SetPublished(f.overrides)
	}
	return nil
}

func TestFleetCardListsThisInstanceFirst(t *testing.T) {
	t.Parallel()
	b, in := visit(t, newGate(t, poolgate.Config{}))
	b.await(`!document.querySelector("#fleet").checkVisibility()`)
	newFleet([]config.FleetMember{
		{Instance: markup, Share: 50, State: "silent"},
		{Instance: "wallet-1", Share: 37, Demand: 21, Open: 30, Self: true},
		{Instance: "ledger-1", Service: "ledger", Share: 90, State: "leader"},
	}, in.Manager)
	b.sees("#fleet .title", "177 of 300 connections shared out")
	b.sees("#fleet tbody tr:nth-child(1)", "wallet-1this one\t37\t21\t30")
	b.sees("#fleet tbody tr:nth-child(2)", "ledger-1leader")
	b.sees("#fleet tbody tr:nth-child(3)", markup+"silent")
	b.await(noMarkupRan)

	in.pretend(func(s *adminapi.Status) { s.Fleet.Members, s.Fleet.Error = nil, "connection refused" })
	b.sees("#fleet .error", "connection refused")
	b.sees("#chips", "fleet store unreachable")
}

func TestPublishedOverrideReachesAndLeavesEveryMember(t *testing.T) {
	t.Parallel()
	b, in := visit(t, newGate(t, poolgate.Config{}))
	other := newGate(t, poolgate.Config{})
	newFleet(nil, in.Manager, stage.Manage(t, other))
	b.sees("#fleet", "Fleet shop")

	b.click(button("Drain"))
	b.click("#change [name=publish]")
	b.sees("#confirm", "Apply to the fleet")
	b.confirm("failover")
	b.sees(".override", "on-call: failover · whole fleet")
	Equal(t, "the other member drains", other.Config().Draining, true)

	b.click(button("Freeze retries"))
	b.sees("#confirm", "Apply to this instance")
	b.confirm("here only")
	Equal(t, "retries are frozen here", in.Gate().Config().RetriesFrozen, true)
	Equal(t, "retries are frozen on the other member", other.Config().RetriesFrozen, false)

	b.click(button("End Drain"))
	b.sees("#confirm", "Apply to the fleet")
	b.confirm("over")
	Equal(t, "the other member drains", other.Config().Draining, false)
}
