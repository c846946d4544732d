package config_test

import (
	"os"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestFileIsNotTakenHoweverLongItsWriterPauses(t *testing.T) {
	for name, prepare := range map[string]func(path string) error{
		"in place":      func(string) error { return nil },
		"as a new file": os.Remove,
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, poolgate.Config{}, "max_conns: 20", func(r *rig) {
				r.wait(0)
				Must(r.t, prepare(r.path))
				f, err := os.Create(r.path)
				Must(r.t, err)
				for _, part := range []string{"max_conns: 3", "0\n"} {
					_, err = f.WriteString(part)
					Must(r.t, err)
					r.wait(time.Minute)
					r.wantSize(20)
					Has(r.t, r.Status().FileError, "still being written")
				}
				Must(r.t, f.Close())
				r.wait(2 * time.Second)
				if r.wantSize(30); r.Status().FileError != "" {
					r.t.Error(r.Status().FileError)
				}
			})
		})
	}
}
