package config_test

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// 09:00 in Kolkata is 03:30 UTC.
const phasesFile = `
max_conns: 10
phases:
  warm-up: {lasts: 3h, schedule: "0 9 * * *", time_zone: Asia/Kolkata, settings: {max_conns: 20}}
  peak: {lasts: 1h, schedule: "30 9 * * SAT", time_zone: Asia/Kolkata, settings: {max_conns: 60, conns: {min: 30}}}
  cool-down: {lasts: 10m, settings: {max_conns: 15}}
`

// withPhases leaves out the file, whose polling would make fake days slow.
func withPhases(t *testing.T, test func(r *rig, lateStarter func() *rig)) {
	withRig(t, poolgate.Config{}, "", func(r *rig) {
		start := func(r *rig) *rig {
			r.Close()
			var err error
			r.Manager, err = config.Manage(r.gate, config.Options{})
			Must(r.t, err)
			r.t.Cleanup(r.Close)
			Must(r.t, r.Apply([]byte(phasesFile), by))
			return r
		}
		test(start(r), func() *rig { return start(newRig(r.t, poolgate.Config{}, "")) })
	})
}

func TestScheduleRunsInItsZoneAndLateStartersAgree(t *testing.T) {
	withPhases(t, func(r *rig, lateStarter func() *rig) {
		for _, step := range []struct {
			wait          time.Duration
			size, prewarm int
		}{
			{3*time.Hour + 30*time.Minute - time.Second, 10, 0},
			{time.Second, 20, 20},
			{30 * time.Minute, 60, 30},
			{time.Hour, 10, 0}, // the warm-up does not come back
			{23 * time.Hour, 20, 20},
			{3 * time.Hour, 10, 0},
		} {
			r.wait(step.wait)
			for _, r := range []*rig{r, lateStarter()} {
				if r.wantSize(step.size); r.gate.Config().Conns.Min != step.prewarm {
					r.t.Errorf("%+v: it prewarms %d", step, r.gate.Config().Conns.Min)
				}
			}
		}
	})
}

func TestLatestSwitchWinsWhateverItsSource(t *testing.T) {
	withPhases(t, func(r *rig, _ func() *rig) {
		Says(r.t, r.EnterPhase("peek", 0, by), `did you mean "peak"?`)
		Must(r.t, r.EnterPhase("cool-down", 12*time.Hour, by))
		r.wantSize(15)
		r.wait(3*time.Hour + 40*time.Minute)
		r.wantSize(20)
		Must(r.t, r.EnterPhase(config.Normal, 0, by))
		r.Announce(message("peak", 1, time.Minute))
		r.wantSize(10)
		r.Announce(message("peak", 2, 0))
		r.wantSize(60)
		Must(r.t, r.Apply([]byte("max_conns: 11"), by))
		r.wantSize(11)
	})
}

func message(phase string, epoch uint64, age time.Duration) config.Message {
	return config.Message{Body: fmt.Appendf(nil, `{"phase":%q,"epoch":"%d"}`, phase, epoch), Sent: time.Now().Add(-age)}
}

func TestBadMessagesAreIgnoredAndCounted(t *testing.T) {
	withPhases(t, func(r *rig, _ func() *rig) {
		const epoch = 202405210930
		r.Announce(message("warm-up", epoch, 0), message("peak", epoch, -time.Hour))
		r.wait(59 * time.Minute)
		r.Announce(message("peak", epoch, 0), message("warm-up", epoch, 0), message("cool-down", epoch-1, 0))
		for _, body := range []string{
			``, `peak`, `{"phase":"peak"}`, `{"phase":"sale","epoch":202405210931}`, `{"phase":"peak","epoch":"soon"}`, `{"phase":"peak","epoch":-1}`,
			`{"phase":"cool-down","epoch":2024052109300}`, `{"phase":"cool-down","epoch":202405210931}` + strings.Repeat(" ", 4<<10),
		} {
			r.Announce(config.Message{Body: []byte(body)})
		}
		r.wantSize(60)
		Equal(r.t, "the counts", r.Status().Messages, config.MessageCounts{Accepted: 2, Repeated: 2, Stale: 1, Malformed: 8})
		r.wait(time.Minute) // its end was never announced
		r.wantSize(10)
		r.Announce(config.Message{Body: []byte(`{"epoch":202405210931,"phase":"cool-down","by":"scheduler"}`)})
		r.wantSize(15)
	})
}

func TestMistypedEpochAtTheStartOfAReplayDoesNotBlockTheRest(t *testing.T) {
	withPhases(t, func(r *rig, _ func() *rig) {
		r.Announce(message("warm-up", 2024052109300, 2*time.Minute), message("peak", 202405220930, time.Minute))
		r.wantSize(60)
		r.Announce(message("cool-down", 202405221030, 0), message("peak", 2024052211300, 0))
		r.wantSize(15)
	})
}

func TestReplayEntersOnlyThePhaseThatIsLeft(t *testing.T) {
	withPhases(t, func(r *rig, _ func() *rig) {
		r.Announce(message("warm-up", 1, time.Hour), message("peak", 2, 40*time.Minute), message("cool-down", 3, 20*time.Minute))
		r.wantSize(10)
		if log := r.log.String(); strings.Contains(log, "phase entered") {
			r.t.Error(log)
		}
	})
}

func FuzzMessage(f *testing.F) {
	f.Add([]byte(`{"phase":"peak","epoch":"202405210930"}`))
	f.Add([]byte(`{"phase":"normal","epoch":1}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		gate, _ := poolgate.New(poolgate.Config{Logger: slog.New(slog.DiscardHandler)})
		m, err := config.Manage(gate, config.Options{})
		if err != nil || m.Apply([]byte("phases: {peak: {lasts: 1h}}"), by) != nil {
			t.Fatal("no manager")
		}
		defer m.Close()
		m.Announce(config.Message{Body: body}, config.Message{Body: body})
		s := m.Status()
		if s.Messages != (config.MessageCounts{Accepted: 1, Repeated: 1}) && (s.Messages != config.MessageCounts{Malformed: 2} || s.Phase != nil) {
			t.Fatalf("%+v in phase %+v", s.Messages, s.Phase)
		}
	})
}
