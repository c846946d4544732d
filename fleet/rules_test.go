package fleet

import (
	"maps"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// These rules guard against coincidences that random histories seldom produce.

func sweptLedger() *ledger { return &ledger{term: "now", accounts: map[string]*account{}, swept: true} }

// Two seats leave 8 of this budget to lend.
var twoSeats = Config{Budget: 12, MaxInstances: 2, Floor: 1}.withDefaults()

func says(beat uint64, term string, held, want int) report {
	return report{Beat: beat, Term: term, Weight: 1, Floor: 1, Budget: 12, MaxInstances: 2, Lease: 3000, Held: held, usage: usage{Want: want, Max: want}}
}

func TestNothingIsLentWhileAReportPredatesTheTerm(t *testing.T) {
	l := sweptLedger()
	l.hear("a", says(1, "earlier", 1, 1), 0)
	l.hear("b", says(1, "now", 1, 20), 0)
	if got := l.answer(twoSeats, 0, true); !maps.Equal(got, map[string]grant{"a": {Beat: 1}, "b": {Beat: 1}}) {
		t.Errorf("grants are %v; want only renewals, since an earlier leader may have raised a", got)
	}
	l.hear("a", says(2, "now", 4, 1), 0)
	Equal(t, "b's share, of what a does not hold", l.answer(twoSeats, 0, true)["b"].Share, 6)
}

func TestLateReportDoesNotLowerACharge(t *testing.T) {
	l := sweptLedger()
	l.hear("a", says(2, "now", 9, 1), 0)
	l.hear("a", says(1, "now", 1, 1), 0)
	l.hear("b", says(1, "now", 1, 20), 0)
	Equal(t, "b's share while a holds all", l.answer(twoSeats, 0, true)["b"].Share, 1)
}

func TestLateGrantRenewsButDoesNotRaise(t *testing.T) {
	h := newWorld(t, 1, twoSeats).start(1, 1, nil).node.holder
	first, _, _ := h.nextBeat()
	h.nextBeat()
	h.accept(grant{Beat: first, Share: 9})
	if got := h.state(); got.share != 1 || !got.leased {
		t.Errorf("the holder is at %+v; want a lease on the share that its latest beat declared", got)
	}
}

func TestLostHeadStartsANewTerm(t *testing.T) {
	w := settled(t, 1, 2)
	leader := w.leader().node
	term := leader.reign.term
	w.loseWrites(2 * leader.tick())
	w.run(2 * leader.tick())
	if leader.reign.term == term {
		t.Error("the leader goes on with its ledger, though another may have led in the lost history")
	}
}

// Instances of every later release share a store with those that write these.
func TestRecordsOfFormatOneKeepTheirMeaning(t *testing.T) {
	text, err := os.ReadFile("testdata/format1.tsv")
	Must(t, err)
	stored := map[string]string{}
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "\t")
		stored[key] = value
	}
	k, created := keysOf("shop"), time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)
	checkFormat(t, stored[k.head()], head{1, "a.0", 7, "a", "b", 3000, "9f"})
	checkFormat(t, stored[k.page(3)], page{1, map[string]grant{"a": {4, 9, 0}, "b": {2, 0, 0}}})
	checkFormat(t, stored[k.members()+"a"], report{1, 4, "a.0", 3, "web-1", "web", 2, 1, 90, 12, 3000, 50, 8, 9, usage{7, 5, 20, 30, 12.5}, true, firstRelease})
	checkFormat(t, stored[k.overrides()+"x1"], published{1, config.Override{
		ID: "x1", Kind: config.CapClass, Target: "batch", Conns: 2, Author: config.Author{Owner: "on-call", Reason: "slow"},
		Created: created, Expires: created.Add(10 * time.Minute),
	}})
	// A leader counts the connections of other releases by this.
	if label := (&dialect.Dialect{Database: dialect.PostgreSQL}).FleetLabel(labelOf("shop"), "a"); !strings.Contains(label, " poolgate:e28e2409:a'") {
		t.Errorf("sessions are labelled with %s", label)
	}
}

func checkFormat[R record](t *testing.T, text string, want R) {
	t.Helper()
	if got := encode(want); got != text {
		t.Fatalf("%T is written as %s; want %s", want, got, text)
	}
	if got, ok := decode[R](`{"added_later":[1],` + text[1:]); !ok || !reflect.DeepEqual(got, want) {
		t.Errorf("%s is read as %+v", text, got)
	}
	if _, ok := decode[R](`{"v":2` + text[len(`{"v":1`):]); ok {
		t.Errorf("a %T of a later format was accepted", want)
	}
}

func TestFleetRecoversFromDamagedRecords(t *testing.T) {
	w := settled(t, 1, 2)
	for key := range w.data {
		w.data[key] = `{"v":1,"beat":99999,"weight":0`
	}
	w.data[keysOf("default").members()+"x"] = `{"v":1,"beat":1,"lease_ms":3000,"weight":1,"max_instances":1,"held":-5}`
	w.procs[0].want = 60
	w.until(15*time.Second, "shares follow demand again", w.sharesAre(49, 1))
}
