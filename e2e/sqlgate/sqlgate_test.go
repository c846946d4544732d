package sqlgate_test

import (
	"strings"
	"testing"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	_ "modernc.org/sqlite"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/sqlgate"
)

func TestTwoDatabasesShareAGate(t *testing.T) {
	orders, err := sqlgate.Open("sqlite", "file:orders?mode=memory&cache=shared", poolgate.Config{MaxConns: 4})
	Must(t, err)
	defer orders.Close()
	var answer int
	Must(t, orders.DB().QueryRow("select 6 * ?", 7).Scan(&answer))
	Equal(t, "answer", answer, 42)
	Equal(t, "admitted", orders.Gate().Stats().Admitted, 1)

	audit, err := sqlgate.OpenOn(orders.Gate(), "sqlite", "file:audit?mode=memory&cache=shared")
	Must(t, err)
	defer audit.Close()
	Must(t, audit.DB().Ping())
	Equal(t, "open connections", orders.Gate().Stats().Conns.Open, 2)
	Equal(t, "MaxConns", audit.Gate().Stats().MaxConns, 4)

}

func TestBadInputIsNamed(t *testing.T) {
	for _, c := range []struct {
		driver, dsn string
		cfg         poolgate.Config
		want        string
	}{
		{"u:SECRET@tcp(h)/d", "mysql", poolgate.Config{}, "no driver"},
		{"mysql", "u:SECRET@tcp(h)/d?timeout=soon", poolgate.Config{}, "soon"},
		{"pgz", "postgres://u:SECRET@h/d", poolgate.Config{}, `unknown driver "pgz"`},
		{"mysql", "u:SECRET/d", poolgate.Config{}, "tcp(host:port)"},
		{"pgx", "host=h", poolgate.Config{Conns: poolgate.ConnConfig{ControlDSN: "password='SECRET"}}, "Config.Conns.ControlDSN"},
		{"sqlite", "", poolgate.Config{Conns: poolgate.ConnConfig{Grace: -1}}, "Config.Conns.Grace"},
		{"mysql", "", poolgate.Config{Conns: poolgate.ConnConfig{ControlDSN: "u:SECRET/d"}}, "Config.Conns.ControlDSN"},
	} {
		_, err := sqlgate.Open(c.driver, c.dsn, c.cfg)
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("got %v; want an error with %q and no password", err, c.want)
		}
	}
}
