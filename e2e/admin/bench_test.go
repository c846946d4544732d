package admin_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/testkit/busygate"
)

func busyHandler(b *testing.B, scale int) http.Handler {
	var members []config.FleetMember
	for i := range 30 * scale {
		members = append(members, config.FleetMember{Instance: fmt.Sprint("wallet-", i), Share: 1})
	}
	m := busygate.New(b, scale)
	newFleet(members, m)
	return handlerOf(b, m)
}

func BenchmarkAPI(b *testing.B) {
	for _, route := range []string{"GET status", "GET config", "POST overrides"} {
		b.Run(route, func(b *testing.B) {
			busygate.Sizes(b, func(b *testing.B, scale int) {
				handler := busyHandler(b, scale)
				method, path, _ := strings.Cut(route, " ")
				for i := 0; b.Loop(); i++ {
					body := fmt.Sprintf(`{"kind":"pause_class","target":"class-%d","id":"a","for_seconds":60,"owner":"on-call","reason":"test"}`, i%2)
					r, w := httptest.NewRequest(method, "/api/v1/"+path, strings.NewReader(body)), httptest.NewRecorder()
					r.Header = http.Header{"Authorization": {"Bearer " + token}, "Content-Type": {"application/json"}}
					if handler.ServeHTTP(w, r); w.Code != http.StatusOK {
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
		server, browser := httptest.NewServer(busyHandler(b, scale)), newBrowser(b)
		defer server.Close()
		browser.do(chromedp.Navigate(server.URL + "/#token=" + token))
		browser.sees("#events", "Override set") // the token is now stored
		for b.Loop() {
			browser.do(chromedp.Navigate(server.URL))
			browser.sees("#events", "Override set")
		}
	})
}
