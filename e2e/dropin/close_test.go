package dropin

import (
	"context"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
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
				Equal(t, "connections closing at once", closing.Add(1), 1)
				time.Sleep(10 * time.Millisecond)
				closing.Add(-1)
			}})
			Must(t, h.Exec(t.Context(), "create table t (n int)"))
			for _, conn := range h.Hold(t, 2) {
				Must(t, conn.Exec(t.Context(), "insert into t values (1)"))
				conn.Release()
			}
			if round%2 == 0 {
				h.Close()
			} else {
				Must(t, h.DB.Close())
			}
			data, err := os.ReadFile(file)
			Must(t, err)
			Must(t, os.WriteFile(file+".copy", data, 0o600))
			Equal(t, "rows in the copy", s.Plain(t, file+".copy", 1).MustInt(t, "select count(*) from t"), 2)
		}
	})
}

func TestSettersMeanWhatTheyMeanOnTheBarePool(t *testing.T) {
	each(t, sqlServers, bareAndGated, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		h := s.open(t, dsn, 4)
		leaves := func(what string, n int) {
			t.Helper()
			testdb.Within(t, soon, what+" to close connections", func() bool { return db.Backends(t) <= n })
			Equal(t, "backends after "+what, db.Backends(t), n)
		}
		h.Warm(t, 4)
		h.DB.SetMaxIdleConns(3)
		leaves("SetMaxIdleConns(3)", 3)
		h.DB.SetMaxIdleConns(0)
		leaves("SetMaxIdleConns(0)", 0)
		if first := h.MustInt(t, s.Backend()); h.MustInt(t, s.Backend()) == first {
			t.Error("a connection was kept after SetMaxIdleConns(0)")
		}
		leaves("a query with no room for idle connections", 0)

		h.DB.SetMaxIdleConns(4)
		h.Warm(t, 4)
		h.DB.SetMaxOpenConns(1)
		holder := h.Hold(t, 1)[0]
		Is(t, h.Exec(Within(t, 200*time.Millisecond), "select 1"), context.DeadlineExceeded)
		holder.Release()
		leaves("SetMaxOpenConns(1)", 1)
		h.DB.SetMaxOpenConns(0)
		h.DB.SetMaxIdleConns(4)

		for name, set := range map[string]func(time.Duration){"SetConnMaxLifetime": h.DB.SetConnMaxLifetime, "SetConnMaxIdleTime": h.DB.SetConnMaxIdleTime} {
			h.Warm(t, 2)
			set(time.Millisecond)
			leaves(name, 0)
			set(0)
			backend := h.MustInt(t, s.Backend())
			time.Sleep(200 * time.Millisecond)
			Equal(t, "the backend after "+name+"(0)", h.MustInt(t, s.Backend()), backend)
		}
	})
}
