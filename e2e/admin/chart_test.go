package admin_test

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestTapOnAChartGivesAReading(t *testing.T) {
	t.Parallel()
	b, _ := visit(t, newGate(t, poolgate.Config{}))
	b.usePhone()
	b.await(`innerWidth === 360 && document.querySelector("#throughput path.line").getAttribute("d")`)
	b.tapUntil("#throughput .chart", showing("#throughput .title small", "at "))
	b.tapUntil("#classes h2", showing("#throughput .title small", "per second"))
}

// tapUntil taps again if a refresh moved the element from under the finger.
func (b browser) tapUntil(selector, condition string) {
	b.t.Helper()
	testdb.Within(b.t, time.Minute, condition, func() bool {
		b.do(chromedp.Tap(chromedp.CSS(selector)))
		return b.holds(condition)
	})
}

func TestTapOnTheDrillsReportGivesAReading(t *testing.T) {
	t.Parallel()
	server, b := httptest.NewServer(http.FileServer(http.Dir("../../cmd/poolgate/internal/drill/testdata"))), newBrowser(t)
	t.Cleanup(server.Close)
	b.usePhone()
	b.do(chromedp.Navigate(server.URL + "/report.html"))
	b.sees(".verdict", "poolgate did better.")
	const readings = `[...document.querySelectorAll(".reading text")].filter((e) => getComputedStyle(e).display !== "none").map((e) => e.textContent).join()`
	b.await(readings + ` === "" && document.documentElement.scrollWidth <= 360`)
	b.tapUntil("figure:first-child .reading:nth-of-type(3) rect", readings+` === "0.5–0.75 s sent 40 pgxpool 20 poolgate 36"`)
}
