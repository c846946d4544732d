package handletest_test

import (
	"strings"
	"testing"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
)

func TestHoldersNameTheirBackend(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 2})
		for i, conn := range h.Hold(t, 2) {
			got := h.Gate.Holders()[i].Backend
			wantInt(t, conn.Session, int(got.ID), k.Backend())
			if !strings.HasPrefix(got.ClientAddr, "127.0.0.1:") {
				t.Errorf("ClientAddr is %q", got.ClientAddr)
			}
		}
	})
}
