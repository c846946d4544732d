package admin_test

import (
	"net/url"
	"strings"
	"testing"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
)

func (b browser) signIn(token string) {
	b.t.Helper()
	b.fill("token", token)
	b.click("#signin button")
}

func TestTokenThatIsNotAcceptedLeavesTheForm(t *testing.T) {
	t.Parallel()
	in, b := serve(t, stage.Manage(t, newGate(t, poolgate.Config{}))), newBrowser(t)
	for _, fragment := range []string{"abc%", "a%0Ab%00"} {
		b.open(in.url + "#token=" + fragment)
		b.sees("#signin", "That token was not accepted.")
	}
	for _, wrong := range []string{"wrong", "“" + token + "”", strings.Repeat("x", longestHeader)} {
		b.signIn(wrong)
		b.sees("#signin", "That token was not accepted.")
	}

	in.down.Store(true)
	b.signIn(token)
	b.sees("#offline", "No answer")
	b.sees("#signin", "Admin token")
	in.down.Store(false)
	b.sees("#overrides", "none in force")
	b.open(in.url)
	b.sees("#overrides", "none in force")
}

func TestReadOnlyViewShowsEverythingAndOffersNoChange(t *testing.T) {
	t.Parallel()
	gate := newGate(t, poolgate.Config{})
	use(t, gate, "export", poolgate.Batch)
	b, in := visit(t, gate)
	in.override(t, config.PauseClass, "batch", 0)
	in.override(t, config.PauseClass, "batch", 0)
	b.sees(".dormant", "End")

	b.await(`location.hash = "token=` + url.PathEscape(readToken) + `"`)
	b.sees("#chips", "read-only")
	b.sees(".override", "Pause batch")
	b.sees("#classes", "paused")
	b.sees("#operations", "export")
	b.await(`!document.querySelector("[data-change], th.actions") && location.hash === ""`)
}

func TestWarningOfAStaleViewStaysUntilThereIsAnAnswer(t *testing.T) {
	t.Parallel()
	b, in := visit(t, newGate(t, poolgate.Config{}))
	const warning = "This is how it was at"
	in.down.Store(true)
	b.sees("#offline", warning)
	if !b.holds(`document.querySelector("#freeze").click(), ` + showing("#offline", warning) + " && " + showing("#freeze", "Offline")) {
		t.Error("a click on Offline took the warning away")
	}
	asked := in.unanswered.Load()
	testdb.Eventually(t, "the page to go on asking", func() bool { return in.unanswered.Load() > asked+1 })
	in.down.Store(false)

	b.await(showing("#freeze", "Live") + ` && (document.querySelector("#freeze").click(), true)`)
	b.sees("#freeze", "Held at")
	in.override(t, config.Drain, "", 0)
	in.down.Store(true)
	b.sees("#offline", warning)
	in.down.Store(false)
	b.await(showing("#freeze", "Held at") + ` && document.querySelector("#offline").hidden && ` + showing("#overrides", "none in force") +
		` && (document.querySelector("#freeze").click(), true)`)
	b.sees(".override", "Drain")
}
