package config_test

import (
	"cmp"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

var by = config.Author{Owner: "on-call", Reason: "incident 7"}

// rig is a managed gate in fake time, which starts at midnight UTC on Saturday
// 1 January 2000.
type rig struct {
	*config.Manager
	t    *testing.T
	gate *poolgate.Gate
	path string
	log  strings.Builder
}

func withRig(t *testing.T, base poolgate.Config, text string, test func(r *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(newRig(t, base, text)) })
}

func newRig(t *testing.T, base poolgate.Config, text string) *rig {
	r := &rig{t: t, path: filepath.Join(t.TempDir(), "poolgate.yml")}
	base.Logger = slog.New(slog.NewTextHandler(&r.log, nil))
	var err error
	r.gate, err = poolgate.New(base)
	Must(r.t, err)
	Must(r.t, os.WriteFile(r.path, []byte(cmp.Or(text, "{}")), 0o600))
	r.Manager, err = config.Manage(r.gate, config.Options{File: r.path})
	Must(r.t, err)
	t.Cleanup(r.Close)
	return r
}

func (r *rig) wait(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (r *rig) save(text string) {
	Must(r.t, os.WriteFile(r.path, []byte(text), 0o600))
	r.wait(2 * time.Second)
}

func (r *rig) override(kind config.Kind, target string, conns int, d time.Duration) string {
	r.t.Helper()
	o, err := r.Override(override(kind, target, conns, d))
	Must(r.t, err)
	return o.ID
}

func override(kind config.Kind, target string, conns int, d time.Duration) config.Override {
	return config.Override{Kind: kind, Target: target, Conns: conns, Author: by, Expires: time.Now().Add(d)}
}

func (r *rig) wantSize(want int) {
	r.t.Helper()
	if got := r.gate.Stats().MaxConns; got != want {
		r.t.Fatalf("the pool's size is %d, want %d; log:\n%s", got, want, &r.log)
	}
}
