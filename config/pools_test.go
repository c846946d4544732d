package config_test

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// withPools runs a test on the pools orders, of 10, and audit, of 4. The rig is that of audit.
func withPools(t *testing.T, text string, test func(r *rig, wantSizes func(string))) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, path: filepath.Join(t.TempDir(), "poolgate.yml")}
		logger := slog.New(slog.NewTextHandler(&r.log, nil))
		orders := Got(poolgate.New(poolgate.Config{MaxConns: 10, Logger: logger}))
		r.gate = Got(poolgate.New(poolgate.Config{MaxConns: 4, Logger: logger}))
		Must(t, os.WriteFile(r.path, []byte(text), 0o600))
		main, err := config.ManageAll(config.Options{File: r.path}, config.Pool{Name: "orders", Gate: orders}, config.Pool{Name: "audit", Gate: r.gate})
		Must(t, err)
		defer main.Close()
		r.Manager = Got(main.Of("audit"))
		test(r, func(want string) {
			t.Helper()
			Equal(t, "the sizes", fmt.Sprint(orders.Stats().MaxConns, r.gate.Stats().MaxConns), want)
			Equal(t, "the versions", r.Status().Version.ID, main.Status().Version.ID)
		})
	})
}

func TestKeysThatNameNoPoolSetOnlyTheMainOne(t *testing.T) {
	withPools(t, "max_conns: 30", func(r *rig, wantSizes func(string)) {
		wantSizes("30 4")
		r.save("{max_conns: 31, pools: {audit: {max_conns: 6}}}")
		wantSizes("31 6")
		r.save("pools: {orders: {max_conns: 32}}")
		wantSizes("32 4")
		Must(r.t, r.Rollback("", by))
		wantSizes("31 6")
		r.override(config.Resize, "", 2, time.Minute)
		wantSizes("31 2")
		Has(r.t, r.log.String(), "pool=audit owner=on-call")
	})
}

func TestAFileThatOnePoolCannotTakeChangesNone(t *testing.T) {
	withPools(t, "{}", func(r *rig, wantSizes func(string)) {
		for text, fault := range map[string]string{
			"max_conns: 30\npools:\n  audit:\n    classes: {critical: {reserve: 5}}":                ":4: pools.audit.classes: reserve adds up to 5",
			"classes: {critical: {reserve: 11}}\npools: {audit: {max_conns: 9}}":                    ":1: classes: reserve adds up to 11",
			"max_conns: 30\npools:\n  audti: {max_conns: 5}":                                        `:3: pools.audti: unknown pool; did you mean "audit"?`,
			"max_conns: 30\npools:\n  orders: {max_wait: 1s}":                                       ":3: pools.orders: is the main pool",
			"max_conns: 30\npools: {'': {max_conns: 5}}":                                            "want a name",
			"max_conns: 30\npools: {audit: {operations: {list: {max_statement: 0s}}}}":              "leave it out to get the limit of the class",
			"max_conns: 30\nphases: {peak: {lasts: 1h, settings: {pools: {logs: {max_conns: 5}}}}}": "phases.peak.settings.pools.logs: unknown pool",
		} {
			r.save(text)
			Has(r.t, r.Status().FileError, fault)
			Says(r.t, r.Apply([]byte(text), by), fault)
			Says(r.t, r.Try([]byte(text), time.Minute, by), fault)
			wantSizes("10 4")
		}
	})
}

func TestPhasesAndTrialsCoverEveryPool(t *testing.T) {
	const text = "phases: {peak: {lasts: 1h, settings: {max_conns: 60, pools: {audit: {max_conns: 2}}}}}"
	withPools(t, text, func(r *rig, wantSizes func(string)) {
		Must(r.t, r.EnterPhase("peak", time.Minute, by))
		wantSizes("60 2")
		r.wait(time.Minute)
		wantSizes("10 4")
		r.Announce(config.Message{Body: []byte(`{"phase":"peak","epoch":1}`)})
		wantSizes("60 2")
		r.wait(time.Hour)
		for _, end := range []func(){func() { r.wait(time.Minute) }, func() { Must(r.t, r.EndTrial(by)) }} {
			Must(r.t, r.Try([]byte("{max_conns: 7, pools: {audit: {max_conns: 3}}}"), time.Minute, by))
			wantSizes("7 3")
			end()
			wantSizes("10 4")
		}
	})
	Has(t, fmt.Sprint(Got(config.Check("f", []byte(text)))), "phases.peak.settings.pools.audit.max_conns 2")
	_, err := config.Check("f", []byte("pools: {audit: {max_conns: 2, classes: {batch: {reserve: 3}}}}"))
	Says(t, err, "pools.audit.classes: reserve adds up to 3")
}

func TestAPhasePrewarmsAnotherPoolOnlyIfItNamesIt(t *testing.T) {
	const text = "phases: {night: {lasts: 1h, settings: {conns: {min: 1}}}, peak: {lasts: 1h, settings: {pools: {audit: {max_conns: 6}}}}}"
	withPools(t, text, func(r *rig, _ func(string)) {
		for phase, want := range map[string]string{"night": "1 0", "peak": "10 6"} {
			Must(r.t, r.EnterPhase(phase, 0, by))
			Equal(r.t, phase, fmt.Sprint(r.All()[0].Gate().Config().Conns.Min, r.gate.Config().Conns.Min), want)
		}
	})
}

func TestVariablesNamePools(t *testing.T) {
	t.Setenv("POOLGATE_MAX_CONNS", "20")
	t.Setenv("POOLGATE_MODE", "observe")
	t.Setenv("POOLGATE_POOLS_ORDERS_MODE", "enforce")
	t.Setenv("POOLGATE_POOLS_AUDIT_MAX_CONNS", "3")
	t.Setenv("POOLGATE_POOLS_LOGS_MAX_CONNS", "3")
	withPools(t, "pools: {audit: {max_conns: 9}}", func(r *rig, wantSizes func(string)) {
		wantSizes("20 3")
		Equal(r.t, "the modes", r.All()[0].Gate().Stats().Mode+" "+r.gate.Stats().Mode, "enforce observe")
		Has(r.t, r.log.String(), "POOLGATE_POOLS_LOGS_MAX_CONNS sets nothing; the pools are orders, audit.")
	})
}

func TestOnePoolsNameMayStartAnothers(t *testing.T) {
	t.Setenv("POOLGATE_POOLS_DB_2_MAX_CONNS", "3")
	t.Setenv("POOLGATE_POOLS_DB_MAX_CONS", "3")
	cfg := poolgate.Config{MaxConns: 10, Logger: slog.New(slog.DiscardHandler)}
	first, second := Got(poolgate.New(cfg)), Got(poolgate.New(cfg))
	m := Got(config.ManageAll(config.Options{}, config.Pool{Name: "db", Gate: first}, config.Pool{Name: "db-2", Gate: second}))
	defer m.Close()
	Equal(t, "the sizes", fmt.Sprint(first.Stats().MaxConns, second.Stats().MaxConns), "10 3")
	Equal(t, "the warning", m.Status().Events[0].Detail, "POOLGATE_POOLS_DB_MAX_CONS sets nothing; did you mean POOLGATE_POOLS_DB_MAX_CONNS?")
}

func TestBadPoolsAreRefusedAndLeaveTheGatesFree(t *testing.T) {
	a, b, taken := Got(poolgate.New(poolgate.Config{})), Got(poolgate.New(poolgate.Config{})), Got(poolgate.New(poolgate.Config{}))
	defer Got(config.Manage(taken, config.Options{})).Close()
	for fault, second := range map[string]config.Pool{
		"want from 1 to 64": {Name: "a/b", Gate: b}, "has no gate": {Name: "b"}, "more than case": {Name: "MY_DB", Gate: b},
		"share a gate": {Name: "b", Gate: a}, "already has a manager": {Name: "b", Gate: taken},
	} {
		_, err := config.ManageAll(config.Options{}, config.Pool{Name: "my-db", Gate: a}, second)
		Says(t, err, fault)
	}
	Got(config.Manage(a, config.Options{})).Close()
}

func TestAnOperationsTimeLimitsComeFromTheFileAndFromOverrides(t *testing.T) {
	withRig(t, poolgate.Config{}, "operations: {search: {max_wait: 50ms, max_statement: 2s}}", func(r *rig) {
		want := func(wait, statement time.Duration) {
			t.Helper()
			Equal(r.t, "the limits", r.gate.Config().Operations["search"], poolgate.OperationConfig{MaxWait: wait, MaxStatement: statement})
		}
		limit := func(kind config.Kind, seconds float64) error {
			o := override(kind, "search", 0, time.Minute)
			o.ID, o.LimitSeconds = string(kind), seconds
			_, err := r.Override(o)
			return err
		}
		want(50*time.Millisecond, 2*time.Second)
		Must(r.t, limit(config.LimitStatement, 0.9))
		Must(r.t, limit(config.LimitStatement, 0.3))
		want(50*time.Millisecond, 300*time.Millisecond)
		Must(r.t, limit(config.LimitWait, 1))
		want(time.Second, 300*time.Millisecond)
		for _, bad := range []float64{0, -1, 1e-9, 1e300} {
			Says(r.t, limit(config.LimitWait, bad), "want from 1ms")
		}
		Says(r.t, limit(config.BlockOperation, 1), "takes no limit_seconds")
		r.wait(time.Minute)
		want(50*time.Millisecond, 2*time.Second)
	})
}
