package admin_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

var closeChromium = func() {}

func TestMain(m *testing.M) {
	defer func() { closeChromium() }()
	m.Run()
}

func findChromium() (path string, err error) {
	for _, name := range []string{"chromium", "chromium-browser", "google-chrome"} {
		if path, err = exec.LookPath(name); err == nil {
			break
		}
	}
	return path, err
}

// chromium is the one process that all the tests share.
var chromium = sync.OnceValues(func() (context.Context, error) {
	path, _ := findChromium() // newBrowser has checked
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.WSURLReadTimeout(time.Minute),
		chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-gpu", true), chromedp.Flag("disable-quic", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))
	if os.Geteuid() == 0 {
		options = append(options, chromedp.NoSandbox)
	}
	ctx, stop := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, cancel := chromedp.NewContext(ctx)
	closeChromium = func() {
		cancel()
		stop()
	}
	return ctx, chromedp.Do(ctx)
})

// browser is a window with its own storage.
type browser struct {
	t   testing.TB
	ctx context.Context
}

func newBrowser(t testing.TB) browser {
	if _, err := findChromium(); err != nil {
		testdb.Missing(t, err)
	}
	ctx, err := chromium()
	Must(t, err)
	ctx, cancel := chromedp.NewContext(ctx, chromedp.WithNewBrowserContext())
	t.Cleanup(cancel)
	ctx, cancel = context.WithTimeout(ctx, 3*time.Minute)
	t.Cleanup(cancel)
	b := browser{t, ctx}
	b.do(chromedp.EmulateViewport(1360, 900))
	return b
}

// open loads the page, has it refresh five times as often, and keeps its messages on show.
func (b browser) open(url string) {
	b.t.Helper()
	b.do(chromedp.Navigate("about:blank"), chromedp.Navigate(url))
	b.await(`window.plainTimeout ??= setTimeout, window.setTimeout = (f, ms) => ms > 1000 ? 0 : plainTimeout(f, ms / 5)`)
}

func (b browser) usePhone() {
	b.t.Helper()
	b.do(chromedp.EmulateViewport(360, 740, chromedp.EmulateMobile, chromedp.EmulateTouch))
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	Must(b.t, chromedp.Do(b.ctx, steps...))
}

func (b browser) holds(condition string) bool {
	ok, _ := chromedp.Run(b.ctx, chromedp.Evaluate[bool]("!!("+condition+")"))
	return ok
}

func (b browser) await(condition string) {
	b.t.Helper()
	testdb.Within(b.t, time.Minute, condition, func() bool {
		time.Sleep(20 * time.Millisecond) // the page needs the processor too
		return b.holds(condition)
	})
}

func showing(selector, text string) string {
	return fmt.Sprintf(`[...document.querySelectorAll(%q)].some((e) => e.checkVisibility() && (e.innerText ?? e.textContent).includes(%q))`, selector, text)
}

func (b browser) sees(selector, text string) {
	b.t.Helper()
	b.await(showing(selector, text))
}

func (b browser) seesNo(selector, text string) {
	b.t.Helper()
	b.await("!" + showing(selector, text))
}

// click needs no coordinates, which a refresh could outdate.
func (b browser) click(selector string) {
	b.t.Helper()
	b.await(fmt.Sprintf(`((e) => e?.checkVisibility() && !e.disabled && (e.click(), true))(document.querySelector(%q))`, selector))
}

func button(label string) string { return fmt.Sprintf("button[aria-label=%q]", label) }

func (b browser) fill(field, value string) {
	b.t.Helper()
	b.await(fmt.Sprintf(`((e) => e.checkVisibility() && (e.value = %q, true))(document.querySelector("[name=%s]"))`, value, field))
}

// submit sends the open dialog.
func (b browser) submit(reason string) {
	b.t.Helper()
	b.fill("owner", "on-call")
	b.fill("reason", reason)
	b.click("#confirm")
}

// confirm is submit for a change that must succeed.
func (b browser) confirm(reason string) {
	b.t.Helper()
	b.submit(reason)
	b.await(`!document.querySelector("#change").open`)
}

func (b browser) change(label, reason string) {
	b.t.Helper()
	b.click(button(label))
	b.confirm(reason)
}
