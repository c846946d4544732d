package admin_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/busygate"
)

func busyRig(b *testing.B, scale int) *rig {
	m := busygate.New(b, scale)
	handler, err := admin.New(m, admin.Config{Token: token})
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(handler.Close)
	var fleet fixedFleet
	for i := range 30 * scale {
		fleet.members = append(fleet.members, config.FleetMember{Instance: fmt.Sprint("wallet-", i), Share: 1})
	}
	m.SetFleet(fleet)
	return &rig{b, m.Gate(), m, handler}
}

func BenchmarkAPI(b *testing.B) {
	for _, route := range []string{"GET status", "GET config", "POST overrides"} {
		b.Run(route, func(b *testing.B) {
			busygate.Sizes(b, func(b *testing.B, scale int) {
				r := busyRig(b, scale)
				for i := 0; b.Loop(); i++ {
					body := strings.Replace(pauseBatch, `"batch"`, fmt.Sprintf(`"class-%d","id":"a"`, i%2), 1)
					if w := r.send(route, body); w.Code != http.StatusOK {
						b.Fatal(w.Body)
					}
				}
			})
		})
	}
}

// BenchmarkPage runs from the request for the page to its last section being laid out.
func BenchmarkPage(b *testing.B) {
	busygate.Sizes(b, func(b *testing.B, scale int) {
		server, browser := httptest.NewServer(busyRig(b, scale).handler), newBrowser(b)
		defer server.Close()
		browser.do(chromedp.EmulateViewport(1360, 900), chromedp.Navigate(server.URL+"/#token="+token))
		for b.Loop() {
			browser.do(chromedp.Navigate(server.URL))
			browser.sees("#events", "Override set")
		}
	})
}
