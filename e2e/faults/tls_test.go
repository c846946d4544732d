package faults

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

// selfSigned returns a throwaway certificate and its key in one PEM text.
func selfSigned(t *testing.T) string {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{DNSNames: []string{"localhost"}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour)}
	template.Subject.CommonName = "localhost"
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	der, err := x509.MarshalPKCS8PrivateKey(key)
	must(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})) + string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
}

// survivesFaultsUnderTLS repeats the cases in which the pool reaches for a
// connection's socket, which TLS wraps.
func survivesFaultsUnderTLS(t *testing.T, r *rig) {
	h := r.open(t, poolgate.Config{MaxConns: 2, Conns: poolgate.ConnConfig{StopTimeout: 200 * time.Millisecond}})
	h.Warm(t, 2)
	ctx, cancel := context.WithCancel(t.Context())
	result := start(func() error { return h.Exec(ctx, r.Sleep(time.Minute)) })
	r.db.WaitRunning(t, 1)
	cancel()
	if err := resultWithin(slack, result); !r.Ended(err, context.Canceled) {
		t.Errorf("abandoned statement: %v; want the context's error", err)
	}
	testdb.Within(t, time.Second+slack, "the statement to stop", func() bool { return r.db.Running(t) == 0 })

	must(t, pinAll(h, 2))
	r.db.Terminate(t)
	time.Sleep(100 * time.Millisecond)
	must(t, pinAll(h, 2))

	if err := giveUpOn(t, r, h, freezeWhileIdle, slack); !r.Ended(err, context.Canceled) {
		t.Errorf("silent network: %v; want the context's error", err)
	}
	testdb.Within(t, 5*time.Second+slack, "service to resume", func() bool { return h.Exec(within(t, time.Second), "select 1") == nil })
}

func TestPostgresFaultsUnderTLS(t *testing.T) {
	t.Parallel()
	admin, _ := testdb.PrivatePostgres(t, server.Settings{"ssl_cert_file": "tls.pem", "ssl_key_file": "tls.pem"})
	// The server insists on owning its key, so it writes the file itself.
	admin.Exec(t, fmt.Sprintf("copy (select string_to_table('%s', E'\\n')) to program 'umask 077; cat > tls.pem'", selfSigned(t)))
	admin.Exec(t, "alter system set ssl = on")
	admin.Exec(t, "select pg_reload_conf()")
	testdb.Eventually(t, "TLS", func() bool { return admin.Int(t, "select current_setting('ssl')::bool::int") == 1 })
	for _, k := range handletest.Postgres { // in turn, since they share a database
		t.Run(k.Name, func(t *testing.T) {
			r := rigOn(t, k, admin)
			r.dsn = strings.Replace(r.dsn, "sslmode=disable", "sslmode=require", 1)
			survivesFaultsUnderTLS(t, r)
		})
	}
}

func TestMariaDBFaultsUnderTLS(t *testing.T) {
	t.Parallel()
	// The server may run as another user, who cannot enter t.TempDir.
	file, err := os.CreateTemp("", "poolgate-*.pem")
	must(t, err)
	t.Cleanup(func() { must(t, os.Remove(file.Name())) })
	_, err = file.WriteString(selfSigned(t))
	must(t, errors.Join(err, file.Chmod(0o644), file.Close()))
	admin, _ := testdb.PrivateMySQL(t, server.Settings{"ssl_cert": file.Name(), "ssl_key": file.Name()})
	r := rigOn(t, handletest.MySQL, admin)
	r.dsn += "&tls=skip-verify"
	survivesFaultsUnderTLS(t, r)
}
