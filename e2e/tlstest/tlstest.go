// Package tlstest gives throwaway servers a self-signed certificate.
package tlstest

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http/httptest"
	"os"
	"testing"

	"github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

// certificate returns httptest's certificate and its key in one PEM text.
func certificate() []byte {
	web := httptest.NewTLSServer(nil)
	web.Close()
	key := expect.Got(x509.MarshalPKCS8PrivateKey(web.TLS.Certificates[0].PrivateKey))
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: web.Certificate().Raw})
	return append(text, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
}

// WriteFile writes the certificate and its key to a temporary file. Anyone may
// read it, since the server may run under another account.
func WriteFile() (name string, _ error) {
	f, err := os.CreateTemp("", "poolgate-*.pem")
	if err != nil {
		return "", err
	}
	_, err = f.Write(certificate())
	return f.Name(), errors.Join(err, f.Chmod(0o644), f.Close())
}

// Offer makes the PostgreSQL server of db offer TLS from now on.
func Offer(t testing.TB, db *testdb.DB) {
	// The server insists on owning its key, so it writes the files itself.
	db.Exec(t, fmt.Sprintf(`copy (select string_to_table('%s', E'\n')) to program 'umask 077; tee server.crt > server.key'`, certificate()))
	db.Exec(t, "alter system set ssl = on")
	db.Exec(t, "select pg_reload_conf()")
	testdb.Eventually(t, "TLS", func() bool { return db.Int(t, "select current_setting('ssl')::bool::int") == 1 })
}
