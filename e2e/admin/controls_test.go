package admin_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// focus puts the keyboard on a button.
func (b browser) focus(label string) {
	b.t.Helper()
	b.await(fmt.Sprintf(`document.querySelector(%q)?.focus({focusVisible: true}), document.activeElement.ariaLabel === %q`, button(label), label))
}

func (b browser) enterOpens(title string) {
	b.t.Helper()
	b.do(chromedp.KeyEvent("\r"))
	b.sees("#change-title", title)
	b.click("#cancel")
}

func TestControlKeepsItsTarget(t *testing.T) {
	t.Parallel()
	b, in := visit(t, newGate(t, poolgate.Config{}))
	rank := func(names, blamed, shown string) {
		t.Helper()
		in.pretend(func(s *adminapi.Status) {
			s.Bottleneck.Level, s.Bottleneck.Kind, s.Bottleneck.Operation = "trouble", "slow_work", blamed
			for name := range strings.FieldsSeq(names) {
				s.Operations = append(s.Operations, adminapi.Operation{Name: name, Usage: adminapi.Usage{
					Running: 1, Recent: adminapi.Recent{Refused: adminapi.Counts[float64]{}},
				}})
			}
		})
		b.await(fmt.Sprintf(`[...document.querySelectorAll("#operations b.dot")].map((e) => e.innerText).join(" ") === %q`, shown))
	}
	rank("a b c", "a", "a b c")
	b.focus("Block b")
	rank("c d e f g h i j a b", "a", "c b d e f g h i")
	b.enterOpens("Block b")

	// A control whose target has gone does not pass to another.
	b.await(`document.activeElement.blur(), true`)
	rank("b a", "a", "b a")
	b.focus("Block b")
	rank("c d e", "c", "c d e")
	b.await(`document.activeElement === document.body`)
	b.await(`document.querySelector("#verdict button").focus(), true`)
	rank("d c e", "d", "d c e")
	b.await(`document.activeElement === document.body`)

	first := in.override(t, config.PauseClass, "batch", 0)
	in.override(t, config.FreezeRetries, "", 0)
	in.override(t, config.Drain, "", 0)
	b.sees(".override", "Drain")
	b.focus("End Freeze retries")
	Must(t, in.Clear(t.Context(), first, config.Author{Owner: "lee", Reason: "over"}))
	b.seesNo(".override", "Pause batch")
	b.enterOpens("End “Freeze retries”")
}

func TestDialogStartsAfreshAndAnswersNumbersPlainly(t *testing.T) {
	t.Parallel()
	gate := newGate(t, poolgate.Config{MaxConns: 20})
	use(t, gate, "export", poolgate.Batch)
	b, _ := visit(t, gate)
	b.click(button("Cap batch"))
	b.fill("conns", "50")
	b.fill("for", "14400")
	b.confirm("first reason")
	b.sees("#toast", "but a cap of 50 holds nothing back, since the whole pool is 20.")

	b.click(button("Resize"))
	b.sees("#change", "The pool's size is now 20.")
	b.await(`((f) => f.reason.value === "" && f.for.value === "900" && f.owner.value === "on-call")(document.querySelector("#change form").elements)`)
	b.fill("conns", "12345678901234567890")
	b.submit("typo")
	b.sees("#change .error", "want a whole number from 1 to a million")
	Equal(t, "the size", gate.Stats().MaxConns, 20)
}

func TestOnlyWhatIsInForceShowsAsInForce(t *testing.T) {
	t.Parallel()
	gate := newGate(t, poolgate.Config{})
	use(t, gate, "export", poolgate.Batch)
	b, in := visit(t, gate)
	inForce := func(want string) {
		t.Helper()
		b.await(fmt.Sprintf(`[...document.querySelectorAll(".override b")].map((e) => e.innerText).join() === %q`, want))
	}
	in.override(t, config.CapOperation, "export", 3)
	in.override(t, config.CapOperation, "export", 2)
	in.override(t, config.PauseClass, "batch", 0)
	in.override(t, config.PauseClass, "batch", 0)
	inForce("Cap export at 2,Pause batch")
	b.sees(".dormant", "Not in force while a newer override replaces it: Cap export at 3")
	b.sees("#classes", "paused")

	in.override(t, config.SetMode, "observe", 0)
	inForce("Set the mode to observe")
	b.sees(".dormant", "Not in force while the mode is observe: Pause batch")
	b.seesNo("#classes", "paused")
	b.seesNo("#operations", "cap 2")

	b.change("End Set the mode to observe", "done")
	b.change("Resume batch", "done")
	inForce("Cap export at 2")
}
