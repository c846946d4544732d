package adminclient

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/poolgate/poolgate/internal/control/adminapi"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestEveryAddressOfANameIsAnInstance(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set(adminapi.Header, "1")
		fmt.Fprintf(w, `{"instance":%q}`, r.Host+r.URL.Path)
	}))
	defer server.Close()
	_, port, _ := net.SplitHostPort(server.Listener.Addr().String())
	clients, err := Targets{
		URLs: []string{"wallet.test:" + port + "/ops/"}, EveryAddress: true,
		LookupHost: func(context.Context, string) ([]string, error) { return []string{"::1", "127.0.0.1", "127.0.0.1"}, nil },
	}.Clients(t.Context())
	if err != nil || len(clients) != 2 || clients[1].Name != "[::1]:"+port {
		t.Fatal(clients, err)
	}
	if s, err := clients[0].Status(t.Context()); err != nil || s.Instance != "wallet.test:"+port+"/ops/api/v1/status" {
		t.Error(s.Instance, err)
	}
}

func TestRedirectIsNotFollowed(t *testing.T) {
	server := httptest.NewServer(http.RedirectHandler("/login", http.StatusFound))
	defer server.Close()
	clients, err := Targets{URLs: []string{server.URL}}.Clients(t.Context())
	Must(t, err)
	_, err = Override(adminapi.OverrideRequest{})(clients[0], t.Context())
	Says(t, err, "302")
}

func TestMisplacedPasswordIsNotRepeated(t *testing.T) {
	for _, text := range []string{"postgres://app:hunter2@db/shop", "http://app:hunter2@host", "app:hunter2@tcp(db)/shop"} {
		if _, err := (Targets{URLs: []string{text}}).Clients(t.Context()); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Error(text, err)
		}
	}
}

func TestTokenReachesNoErrorAndNoProxy(t *testing.T) {
	if _, err := (Targets{TokenFile: "hunter2"}).Clients(t.Context()); err == nil || strings.Contains(err.Error(), "hunter2") {
		t.Error(err)
	}
	clients, err := Targets{URLs: []string{"plain.test", "https://tls.test"}}.Clients(t.Context())
	Must(t, err)
	for i, want := range []bool{false, true} {
		Equal(t, clients[i].Name+" may go through a proxy", clients[i].http.Transport.(*http.Transport).Proxy != nil, want)
	}
}

func TestTwoHandlersOnOnePortAreTwoInstances(t *testing.T) {
	clients, err := Targets{URLs: []string{"a.test/main", "a.test", "a.test/main/"}}.Clients(t.Context())
	if err != nil || len(clients) != 2 {
		t.Error(clients, err)
	}
}
