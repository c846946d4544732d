package config_test

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestBadFileChangesNothingAndNamesLineAndField(t *testing.T) {
	withRig(t, poolgate.Config{MaxConns: 5}, "max_conns: 20", func(r *rig) {
		for text, want := range map[string]string{
			"max_wait: 30":                           ":2: max_wait: is 30, with no unit",
			"max_queue: -1":                          ":2: max_queue: is -1; want zero or more",
			"max_queue: 0":                           ":2: max_queue: cannot be zero",
			"max_wait: 0":                            ":2: max_wait: cannot be zero",
			"conns: {grace: 0ms}":                    ":2: conns.grace: cannot be zero",
			"classes: {batch: {max_conns: 0}}":       "classes.batch.max_conns: cannot be zero; to stop the work, pause",
			"operations: {a: {max_conns: 0}}":        "operations.a.max_conns: cannot be zero",
			"version: 2\nregions: []":                "version: is 2, and this poolgate reads up to 1",
			"mode: watch":                            `:2: mode: is "watch"`,
			"conns:\n  minn: 2":                      `:3: conns.minn: unknown key; did you mean "min"?`,
			"conns:\n  control_dsn: x":               ":3: conns.control_dsn: unknown key",
			"classes:\n  critical:\n    reserve: 31": ":2: classes: reserve adds up to 31; want at most max_conns, which is 30",
			"classes:\n  batch:\n    max_hold: -1s":  ":4: classes.batch.max_hold: is -1s",
			"classes:\n  bacth:\n    paused: true":   `:3: classes.bacth: unknown class; did you mean "batch"?`,
			"classes:\n  Batch:\n    priority: 1":    `:3: classes.Batch: unknown class; did you mean "batch"?`,
			"classes:\n  reports:":                   ":3: classes.reports: sets nothing",
			"callers:\n  a.b/c: nope":                `:3: callers."a.b/c": is "nope"`,

			"phases:\n  p:\n    settings: {}":                                  ":3: phases.p.lasts: want the time",
			"phases:\n  p:\n    lasts: 1h\n    settings:\n      max_queue: -1": ":6: phases.p.settings.max_queue: is -1",
			"phases:\n  p:\n    lasts: 1h\n    schedule: 0 9 * * *":            "phases.p.time_zone: a schedule needs one",
			"phases:\n  p: {lasts: 1h, schedule: 0 9 * * *, time_zone: Mars}":  `time_zone: is "Mars"`,
			"phases:\n  p: {lasts: 1h, schedule: 0 9 30 2 *, time_zone: UTC}":  "schedule: never comes",
			"phases:\n  p: {lasts: 1h, schedule: TZ=UTC, time_zone: UTC}":      "give the zone as time_zone",
			"phases:\n  p: {lasts: 1h, schedule: '@every 1h', time_zone: UTC}": "differ between instances",
			"phases:\n  normal: {lasts: 1h}":                                   "means no phase",
			string(slices.Repeat([]byte("#"), 256<<10)) + "\nmax_queue: 1\n\n": "larger than the limit",
		} {
			r.save("max_conns: 30\n" + text)
			r.wantSize(20)
			Has(r.t, r.Status().FileError, want)
		}
		r.save("")
		Has(r.t, r.Status().FileError, "is empty")
		Must(r.t, os.Remove(r.path))
		r.wait(time.Minute)
		r.wantSize(20)
		if s := r.Status(); s.FileFailures != 28 {
			r.t.Errorf("%d failures; want each of the 28 counted once", s.FileFailures)
		}
		r.save("\ufeffmax_conns: \"30\" # sale\r\n")
		r.wantSize(30)
		if s := r.Status(); s.FileError != "" || len(s.Versions) != 2 {
			r.t.Errorf("%+v", s)
		}
	})
}

func TestEmptyFileIsRefusedEverywhere(t *testing.T) {
	path := filepath.Join(t.TempDir(), "poolgate.yml")
	gate, err := poolgate.New(poolgate.Config{})
	Must(t, errors.Join(err, os.WriteFile(path, []byte("\ufeff\r\n"), 0o600)))
	_, err = config.Manage(gate, config.Options{File: path})
	Says(t, err, "is empty")
	_, err = config.Check(path, nil)
	Says(t, err, "is empty")
}

// The keys come from the names of Config's fields, so this fails if one is
// renamed, or added without a thought for the file.
func TestFileOfFormatOneKeepsItsMeaning(t *testing.T) {
	text, err := os.ReadFile("testdata/format1.yml")
	Must(t, err)
	const ms, s = time.Millisecond, time.Second
	want := poolgate.Config{
		MaxConns: 30, MaxQueue: 500, MaxWait: 2 * s, Mode: poolgate.Observe, LeakAfter: 15 * s, Draining: true, RetriesFrozen: true,
		Classes: map[poolgate.Class]poolgate.ClassConfig{"reports": {
			Priority: 150, Reserve: 1, MaxConns: 6, MaxWait: 20 * s, MaxStatement: 30 * s, MaxHold: time.Minute, Margin: 100 * ms, Paused: true,
		}},
		Callers:    map[string]poolgate.Class{"github.com/riverqueue/river": "reports"},
		Operations: map[string]poolgate.OperationConfig{"monthly-report": {MaxConns: 2, Blocked: true}},
		Conns: poolgate.ConnConfig{
			Min: 4, ConnectTimeout: 3 * s, MaxDials: 5, MaxLifetime: 40 * time.Minute, MaxIdleTime: 7 * time.Minute,
			Grace: 25 * ms, StopTimeout: 4 * s, DiscardChanged: true,
		},
		Breaker: poolgate.BreakerConfig{Wait: 800 * ms, For: 45 * s, Force: poolgate.BreakerClosed},
	}
	withRig(t, poolgate.Config{}, string(text), func(r *rig) {
		got := r.gate.Config()
		if got.Logger = nil; !reflect.DeepEqual(got, want) {
			r.t.Errorf("got %+v, want %+v", got, want)
		}
		later := []string{"conns.multiplexed", "operations.monthly-report.max_wait", "operations.monthly-report.max_statement"} // keys that are newer than the file
		strictyaml.Walk(got, func(path []string, text string) {
			if slices.Contains([]string{"", "0", "0s", "false"}, text) && !slices.Contains(later, strictyaml.Field(path...)) {
				r.t.Errorf("the file leaves out %s", strictyaml.Field(path...))
			}
		})
		if p := r.Status().Phases[0]; p.LastsSeconds != 7200 || p.Next.UTC().Format("Mon 15:04") != "Mon 03:30" {
			r.t.Errorf("%+v", p)
		}
	})
}

func TestSwappedSymlinkIsFollowed(t *testing.T) {
	withRig(t, poolgate.Config{}, "{}", func(r *rig) {
		dir := filepath.Dir(r.path)
		Must(r.t, os.Remove(r.path))
		Must(r.t, os.Symlink("..data/poolgate.yml", r.path))
		for _, size := range []int{21, 22} {
			next := fmt.Sprint("..", size)
			Must(r.t, os.Mkdir(filepath.Join(dir, next), 0o700))
			Must(r.t, os.WriteFile(filepath.Join(dir, next, "poolgate.yml"), fmt.Append(nil, "max_conns: ", size), 0o600))
			Must(r.t, os.Symlink(next, filepath.Join(dir, "..tmp")))
			Must(r.t, os.Rename(filepath.Join(dir, "..tmp"), filepath.Join(dir, "..data")))
			r.wait(2 * time.Second)
			r.wantSize(size)
		}
	})
}

func TestFileCaughtHalfWrittenIsNotTaken(t *testing.T) {
	withRig(t, poolgate.Config{}, "max_conns: 20", func(r *rig) {
		r.wait(950 * time.Millisecond)
		Must(r.t, os.WriteFile(r.path, []byte("max_conns: 3"), 0o600))
		r.wait(100 * time.Millisecond)
		r.save("max_conns: 30")
		r.wantSize(30)
		if versions := r.Status().Versions; len(versions) != 2 {
			r.t.Errorf("%+v", versions)
		}
	})
}

func TestEnvironmentBeatsTheFile(t *testing.T) {
	t.Setenv("POOLGATE_MAX_CONNS", " 40 ")
	t.Setenv("POOLGATE_MODE", "Observe")
	t.Setenv("POOLGATE_CLASSES_NIGHT_JOBS_MAX_WAIT", "3s")
	t.Setenv("POOLGATE_MAX_QUEU", "1")
	t.Setenv("POOLGATE_OPERATIONS_EXPORT_BLOCKED", "true")
	t.Setenv("POOLGATE_CLASSES_SETTLEMENT_EXPORTS_PAUSED", "true")
	t.Setenv("POOLGATE_TOKEN", "secret")
	withRig(t, poolgate.Config{}, "{max_conns: 20, mode: enforce, classes: {night-jobs: {priority: 50}}}", func(r *rig) {
		r.wantSize(40)
		if c := r.gate.Config(); c.Mode != poolgate.Observe || c.Classes["night-jobs"].MaxWait != 3*time.Second {
			r.t.Errorf("%+v", c)
		}
		if log := r.log.String(); len(r.Status().Events) != 2 || slices.Contains(r.Settings(), config.Setting{Name: "max_conns", Value: "40", Layer: "file"}) {
			r.t.Error(log, r.Settings())
		}
		Has(r.t, r.log.String(), "POOLGATE_MAX_QUEU sets nothing; did you mean POOLGATE_MAX_QUEUE?",
			"EXPORT_BLOCKED sets nothing; only the file has operations", "EXPORTS_PAUSED sets nothing")
	})
}

func TestBadVariableIsNamedAndLeavesTheGateFree(t *testing.T) {
	gate, err := poolgate.New(poolgate.Config{})
	Must(t, err)
	for value, want := range map[string]string{
		"30": "MAIN_MAX_WAIT is 30, with no unit", "-1s": "MAIN_MAX_WAIT is -1s", "0": "MAIN_MAX_WAIT cannot be zero",
		strings.Repeat("1", 501): "MAIN_MAX_WAIT has 501 bytes",
	} {
		t.Setenv("MAIN_MAX_WAIT", value)
		_, err := config.Manage(gate, config.Options{EnvPrefix: "MAIN_"})
		Says(t, err, want)
	}
	m, err := config.Manage(gate, config.Options{})
	Must(t, err)
	defer m.Close()
	_, err = config.Manage(gate, config.Options{})
	Says(t, err, "already has a manager")
	t.Setenv("POOLGATE_CLASSES_NIGHT_JOBS_PAUSED", "1")
	Says(t, m.Apply([]byte("classes: {night-jobs: {priority: 1}, night_jobs: {priority: 2}}"), by), "any of 2 classes")
}

func TestRollbackGoesBackStepByStepAndHoldsUntilTheFileChanges(t *testing.T) {
	withRig(t, poolgate.Config{}, "max_conns: 1", func(r *rig) {
		r.save("max_conns: 2")
		Must(r.t, r.Apply([]byte("max_conns: 3"), by))
		third := r.Status().Version.ID
		for _, want := range []int{2, 1} {
			Must(r.t, r.Rollback("", by))
			r.wait(time.Minute)
			r.wantSize(want)
		}
		Says(r.t, r.Rollback("", by), "not found")
		Must(r.t, r.Rollback(third, by))
		r.wantSize(3)
		Must(r.t, r.Reload(by))
		r.wantSize(2)
		r.save("max_conns: 4")
		r.wantSize(4)
	})
}

func TestProgramsOwnChangesOutliveReloadsOfOtherFields(t *testing.T) {
	withRig(t, poolgate.Config{MaxConns: 5}, "max_conns: 20", func(r *rig) {
		Must(r.t, r.gate.Resize(25))
		r.save("{max_conns: 20, max_wait: 1s}")
		r.wantSize(25)
		Must(r.t, r.Try([]byte("max_conns: 40"), time.Minute, by))
		r.wantSize(40)
		r.wait(time.Minute)
		r.wantSize(25)
		r.save("max_conns: 30")
		r.wantSize(30)
		Has(r.t, r.log.String(), "trial ran out", `config replaces what the program had set" detail=max_conns`)
		r.save("{}")
		r.wantSize(25)
	})
}

func TestResultDependsOnTheLastVersionAlone(t *testing.T) {
	choices := [][]string{
		{"", "max_conns: 30", "max_conns: 40"},
		{"", "max_wait: 1s", "max_wait: 2s"},
		{"", "classes: {batch: {paused: true}}", "classes: {batch: {max_conns: 3}}", "classes: {reports: {priority: 5}}",
			"classes: {reports: {priority: 5, paused: false}}", "classes: {reports: {reserve: 1}}", "classes: {reports: {paused: false}}"},
		{"", "operations: {a.b: {blocked: true}}", "operations: {a.b: {max_conns: 1}}", "operations: {a.b: {max_conns: 1, blocked: true}}"},
		{"", "callers: {x: admin}", "callers: {y: batch}"},
	}
	after := func(t *rapid.T, texts ...string) poolgate.Config {
		gate, _ := poolgate.New(poolgate.Config{
			MaxConns: 5, MaxWait: time.Second, Logger: slog.New(slog.DiscardHandler),
			Classes: map[poolgate.Class]poolgate.ClassConfig{poolgate.Batch: {MaxConns: 2}}, Callers: map[string]poolgate.Class{"x": poolgate.Batch},
		})
		m, err := config.Manage(gate, config.Options{})
		for _, text := range texts {
			if err == nil {
				err = m.Apply([]byte(text), by)
			}
		}
		if err != nil {
			t.Fatal(err)
		}
		m.Close()
		return gate.Config()
	}
	file := rapid.Custom(func(t *rapid.T) string {
		text := "# version\n"
		for _, lines := range choices {
			text += rapid.SampledFrom(lines).Draw(t, "line") + "\n"
		}
		return text
	})
	rapid.Check(t, func(t *rapid.T) {
		texts := rapid.SliceOfN(file, 2, 5).Draw(t, "versions")
		if got, want := after(t, texts...), after(t, texts[len(texts)-1]); !reflect.DeepEqual(got, want) {
			t.Fatalf("got %+v, want %+v", got, want)
		}
	})
}

func FuzzFile(f *testing.F) {
	f.Add([]byte(phasesFile))
	f.Add([]byte("classes: {a: {priority: 1, reserve: 2}}\ncallers: {x: a}\noperations: {b: {blocked: yes}}\nbreaker: {force: open}"))
	f.Fuzz(func(t *testing.T, text []byte) {
		gate, _ := poolgate.New(poolgate.Config{Logger: slog.New(slog.DiscardHandler)})
		m, err := config.Manage(gate, config.Options{})
		Must(t, err)
		defer m.Close()
		before, first := gate.Config(), m.Status().Version.ID
		if m.Apply(text, by) == nil {
			checked, err := config.Check("f", text)
			if err != nil {
				t.Fatalf("Check refuses what an instance takes: %v", err)
			}
			inForce, inPhase := m.Settings(), m.Status().Phase != nil
			for _, s := range checked {
				if !inPhase && !strings.HasPrefix(s.Name, "phases.") && !slices.Contains(inForce, s) {
					t.Fatalf("%+v is not among %+v", s, inForce)
				}
			}
			Must(t, m.Rollback(first, by))
		}
		if got := gate.Config(); !reflect.DeepEqual(got, before) {
			t.Fatalf("it left %+v", got)
		}
	})
}

// A variable is refused by name, or sets what the same text sets in the file.
func FuzzVariable(f *testing.F) {
	keys := []string{"max_conns", "max_wait", "mode", "draining", "classes.batch.reserve", "conns.grace", "breaker.force"}
	for i, value := range []string{" 4_0 ", "1 h 30 m", "Observe", "YES", "0", "1.5", "open"} {
		f.Add(uint8(i), value)
	}
	f.Fuzz(func(t *testing.T, which uint8, value string) {
		if strings.Contains(value, "\x00") || strings.TrimSpace(value) == "" {
			t.Skip("not a value that a variable can set")
		}
		key := keys[int(which)%len(keys)]
		name := "FUZZ_" + strings.ToUpper(strings.ReplaceAll(key, ".", "_"))
		t.Setenv(name, value)
		gate, _ := poolgate.New(poolgate.Config{MaxConns: 1_000_000, Logger: slog.New(slog.DiscardHandler)})
		before := gate.Config()
		m, err := config.Manage(gate, config.Options{EnvPrefix: "FUZZ_"})
		if err != nil {
			if !strings.Contains(err.Error(), name) || !reflect.DeepEqual(gate.Config(), before) {
				t.Fatalf("%v, and it left %+v", err, gate.Config())
			}
			return
		}
		defer m.Close()
		text := fmt.Sprintf("{%s: %q%s", strings.ReplaceAll(key, ".", ": {"), strings.ToLower(strings.TrimSpace(value)), strings.Repeat("}", 1+strings.Count(key, ".")))
		inFile, err := config.Check("f", []byte(text))
		if err != nil || !slices.Contains(m.Settings(), config.Setting{Name: key, Value: inFile[0].Value, Layer: "environment"}) {
			t.Fatalf("%s gives %v, %v; the variable gives %v", text, inFile, err, m.Settings())
		}
	})
}
