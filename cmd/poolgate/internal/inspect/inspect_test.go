package inspect

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/diagnosis"
	"github.com/poolgate/poolgate/internal/pool/activity"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestLockTreeShowsEveryWaiterOnce(t *testing.T) {
	waits := map[uint64][]uint64{1: nil, 2: {1}, 3: {2, 1}, 4: {3, 5}, 5: nil, 6: {7}, 7: {6}, 8: {6}, 9: {activity.UnknownBlocker}}
	var sessions []*Backend
	for id, blockers := range waits {
		sessions = append(sessions, &Backend{ID: id, blockers: blockers})
	}
	var shape func(*Lock) string
	shape = func(l *Lock) string {
		text := fmt.Sprint(l.ID)
		for _, w := range l.Waiters {
			text += "(" + shape(w) + ")"
		}
		return text
	}
	var got []string
	for _, root := range lockTree(sessions) {
		got = append(got, fmt.Sprint(shape(root), " ", root.Blocks, " ", root.Cycle))
	}
	if got, want := strings.Join(got, "; "), "1(2)(3(4)) 3 false; 6(7)(8) 2 true; 0(9) 1 false; 5 1 false"; got != want {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

func TestTheRootIsStoppedWhereNoBarrierCanBe(t *testing.T) {
	remedy := func(barriers int, internal string) string {
		sessions := []*Backend{{ID: 1, State: Running, InState: 60, session: "dump"}, {ID: 2, State: Locked, session: "reader", blockers: []uint64{10}}}
		for i := range barriers {
			sessions = append(sessions, &Backend{ID: uint64(10 + i), State: Locked, session: "ddl", Internal: internal, barrier: true, blockers: []uint64{1}})
		}
		s := &Server{}
		s.finish(sessions)
		var ids []uint64
		for _, stop := range (Window{{Server: s}}).Roots()[0].Remedy() {
			ids = append(ids, stop.Backend.ID)
		}
		return fmt.Sprint(ids)
	}
	Equal(t, "two migrations", remedy(2, ""), "[10 11]")
	Equal(t, "an application that locks tables", remedy(20, ""), "[1]")
	Equal(t, "a standby's replay", remedy(1, "startup"), "[1]")
}

func TestWorkGoesOnWhileOnlyMigrationsWaitForIt(t *testing.T) {
	remedy := func(root State, barrier bool, waiters ...string) string {
		sessions := []*Backend{{ID: 1, State: root, InState: 60, session: "dump"}}
		for i, query := range waiters {
			sessions = append(sessions, &Backend{ID: uint64(10 + i), State: Locked, Query: query, session: "ddl", barrier: barrier, blockers: []uint64{1}})
		}
		s := &Server{}
		s.finish(sessions)
		var stops []string
		for _, stop := range Remedies(Window{{Server: s}}.Roots()) {
			stops = append(stops, fmt.Sprint(stop.How, " ", stop.Backend.ID))
		}
		return strings.Join(stops, ", ")
	}
	const alter, index, lock = "alter table t add c int", "create index concurrently on t (c)", "lock table t"
	Equal(t, "two runners of one migration", remedy(Running, true, alter, alter), "cancel 10, cancel 11")
	Equal(t, "an index that waits for old snapshots", remedy(Running, false, index), "cancel 10")
	Equal(t, "a forgotten transaction", remedy(IdleInTx, false, index), "terminate 1")
	Equal(t, "other work waits too", remedy(Running, false, index, "delete from t"), "cancel 1")
	Equal(t, "an application that locks tables", remedy(Running, true, lock, lock), "cancel 1")
}

func TestAUsersPoolSizeReplacesTheDatabases(t *testing.T) {
	// PgBouncer pads the number, and leaves it empty for a user who has none.
	p := newPooler("", map[string][]activity.Row{
		"databases": {{"name": "shop", "pool_size": "20"}},
		"users":     {{"name": "App", "pool_size": "        3"}, {"name": "app", "pool_size": ""}, {"name": "old"}},
		"pools":     {{"database": "shop", "user": "App"}, {"database": "shop", "user": "app"}, {"database": "shop", "user": "old"}},
	})
	Equal(t, "sizes", fmt.Sprint(p.Pools[0].Size, p.Pools[1].Size, p.Pools[2].Size), "3 20 20")
}

func TestANameInAdviceStaysOneWord(t *testing.T) {
	if _, err := exec.LookPath("sh"); err != nil {
		t.Skip(err)
	}
	for _, name := range []string{"", "psql", "my app", "it's", `a\'; echo b`, "$(echo a)", "`echo a`", "*", "~", `a\`} {
		out, err := exec.CommandContext(t.Context(), "sh", "-c", "printf '[%s]' --user="+diagnosis.ShellWord(name)).Output()
		Must(t, err)
		Equal(t, name, string(out), "[--user="+name+"]")
	}
}

func TestALockThatIsTakenAgainIsAnotherHold(t *testing.T) {
	sample := func(second int64, holds ...string) *Snapshot {
		holder := &Backend{ID: 1, State: Running, session: "a", tx: fmt.Sprint(second), holds: holds}
		sessions := []*Backend{holder}
		if len(holds) > 0 {
			sessions = append(sessions, &Backend{ID: 2, State: Locked, session: "b", wants: "x", blockers: []uint64{1}})
		}
		s := &Server{}
		s.finish(sessions)
		s.at = time.Unix(second, 0)
		return &Snapshot{Server: s}
	}
	Equal(t, "held throughout", Window{sample(0, "x"), sample(1, "x"), sample(2, "x")}.Roots()[0].Watched, 2)
	Equal(t, "let go in between", Window{sample(0, "x"), sample(1), sample(2, "x")}.Roots()[0].Watched, 0)
	Equal(t, "roots once it is let go", len(Window{sample(0, "x"), sample(1)}.Roots()), 0)
}

func TestAnIDAloneTiesOnlyWhenItIsUnique(t *testing.T) {
	instance := func(name string, holders ...adminapi.Holder) *Instance {
		return &Instance{Status: adminapi.Status{Instance: name, Holders: holders}}
	}
	backends := []*Backend{{ID: 1, Client: "web:100"}, {ID: 2, Client: "nat:7"}, {ID: 3, Client: "nat:8"}}
	tie(&Snapshot{Server: &Server{Backends: backends}, Instances: []*Instance{
		instance("a", adminapi.Holder{Backend: 1, ClientAddr: "10.0.0.1:100"}, adminapi.Holder{Backend: 2, ClientAddr: "10.0.0.1:101"}, adminapi.Holder{Backend: 3, ClientAddr: "10.0.0.1:102"}),
		instance("b", adminapi.Holder{Backend: 1, ClientAddr: "10.0.0.2:200"}, adminapi.Holder{Backend: 3, ClientAddr: "10.0.0.2:201"}),
	}})
	if h := backends[0].Holder; h == nil || h.Instance != "a" || h.Probable {
		t.Errorf("the same id and port: got %+v", h)
	}
	if h := backends[1].Holder; h == nil || !h.Probable {
		t.Errorf("the same id alone: got %+v", h)
	}
	if h := backends[2].Holder; h != nil {
		t.Errorf("an id that two leases have: got %+v", h)
	}
}

func TestAnUnlistedDatabaseHasTheDefaultPoolSize(t *testing.T) {
	p := newPooler("", map[string][]activity.Row{
		"config": {{"key": "default_pool_size", "value": "7"}},
		"pools":  {{"database": "shop", "user": "app"}},
	})
	Equal(t, "the size", p.Pools[0].Size, 7)
}
