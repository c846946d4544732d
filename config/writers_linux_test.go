package config_test

import (
	"os"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
)

func TestFileIsNotTakenHoweverLongItsWriterPauses(t *testing.T) {
	for name, prepare := range map[string]func(path string) error{
		"in place":      func(string) error { return nil },
		"as a new file": os.Remove,
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, poolgate.Config{}, "max_conns: 20", func(r *rig) {
				r.wait(0)
				r.must(prepare(r.path))
				f, err := os.Create(r.path)
				r.must(err)
				for _, part := range []string{"max_conns: 3", "0\n"} {
					_, err = f.WriteString(part)
					r.must(err)
					r.wait(time.Minute)
					r.wantSize(20)
					wantText(r.t, r.Status().FileError, "still being written")
				}
				r.must(f.Close())
				r.wait(2 * time.Second)
				if r.wantSize(30); r.Status().FileError != "" {
					r.t.Error(r.Status().FileError)
				}
			})
		})
	}
}
