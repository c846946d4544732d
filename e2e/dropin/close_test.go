package dropin

import (
	"context"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestSQLiteFileIsWholeWhenCloseReturns(t *testing.T) {
	each(t, []Kind{SQLite}, bareAndGated, func(t *testing.T, s subject) {
		for round := range 10 {
			file := filepath.Join(t.TempDir(), "db")
			// The last connection to close moves the log into the file. Of two that
			// close at once, each may leave that to the other, though seldom.
			var closing atomic.Int64
			h := s.openHooked(t, "file:"+file+"?_pragma=journal_mode(wal)&_pragma=synchronous(off)", 2, hooks{closing: func() {
				equal(t, "connections closing at once", closing.Add(1), 1)
				time.Sleep(10 * time.Millisecond)
				closing.Add(-1)
			}})
			must(t, exec(t.Context(), h, "create table t (n int)"))
			for _, conn := range h.Hold(t, 2) {
				must(t, conn.Exec(t.Context(), "insert into t values (1)"))
				conn.Release()
			}
			if round%2 == 0 {
				h.Close()
			} else {
				must(t, h.DB.Close())
			}
			data, err := os.ReadFile(file)
			must(t, err)
			must(t, os.WriteFile(file+".copy", data, 0o600))
			equal(t, "rows in the copy", ask(t, s.Plain(t, file+".copy", 1), "select count(*) from t"), 2)
		}
	})
}

func TestSettersMeanWhatTheyMeanOnTheBarePool(t *testing.T) {
	each(t, sqlServers, bareAndGated, func(t *testing.T, s subject) {
		db, dsn := s.newDB(t)
		h := s.open(t, dsn, 4)
		leaves := func(what string, n int) {
			t.Helper()
			testdb.Within(t, soon, what+" to close connections", func() bool { return db.Backends(t) <= n })
			equal(t, "backends after "+what, db.Backends(t), n)
		}
		h.Warm(t, 4)
		h.DB.SetMaxIdleConns(3)
		leaves("SetMaxIdleConns(3)", 3)
		h.DB.SetMaxIdleConns(0)
		leaves("SetMaxIdleConns(0)", 0)
		if first := ask(t, h, s.Backend()); ask(t, h, s.Backend()) == first {
			t.Error("a connection was kept after SetMaxIdleConns(0)")
		}
		leaves("a query with no room for idle connections", 0)

		h.DB.SetMaxIdleConns(4)
		h.Warm(t, 4)
		h.DB.SetMaxOpenConns(1)
		holder := h.Hold(t, 1)[0]
		matches(t, "a second caller after SetMaxOpenConns(1)", h.Exec(within(t, 200*time.Millisecond), "select 1"), context.DeadlineExceeded)
		holder.Release()
		leaves("SetMaxOpenConns(1)", 1)
		h.DB.SetMaxOpenConns(0)
		h.DB.SetMaxIdleConns(4)

		for name, set := range map[string]func(time.Duration){"SetConnMaxLifetime": h.DB.SetConnMaxLifetime, "SetConnMaxIdleTime": h.DB.SetConnMaxIdleTime} {
			h.Warm(t, 2)
			set(time.Millisecond)
			leaves(name, 0)
			set(0)
			backend := ask(t, h, s.Backend())
			time.Sleep(200 * time.Millisecond)
			equal(t, "the backend after "+name+"(0)", ask(t, h, s.Backend()), backend)
		}
	})
}
