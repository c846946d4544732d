package kafkaphase_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	kafkaphase "github.com/poolgate/poolgate/contrib/kafka"
)

const topic = "phases"

func testLog(t *testing.T) *slog.Logger { return slog.New(slog.NewTextHandler(t.Output(), nil)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, cond func() bool) {
	t.Helper()
	for start := time.Now(); !cond(); time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > 30*time.Second {
			t.Fatal("timed out waiting for", what)
		}
	}
}

func manager(t *testing.T, log *slog.Logger) *config.Manager {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 10, Logger: log})
	must(t, err)
	m, err := config.Manage(gate, config.Options{})
	must(t, err)
	t.Cleanup(m.Close)
	text := "phases: {warm-up: {lasts: 1h, settings: {max_conns: 20}}, peak: {lasts: 1h, settings: {max_conns: 60}}}"
	must(t, m.Apply([]byte(text), config.Author{Owner: "test", Reason: "test"}))
	return m
}

func follower(t *testing.T, log *slog.Logger, brokers kgo.Opt) *config.Manager {
	m := manager(t, log)
	var running sync.WaitGroup
	running.Go(func() {
		if err := kafkaphase.Follow(t.Context(), m, topic, brokers); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(running.Wait)
	return m
}

func cluster(t *testing.T) (brokers kgo.Opt, send func(age time.Duration, bodies ...string)) {
	fake, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, topic))
	must(t, err)
	t.Cleanup(fake.Close)
	brokers = kgo.SeedBrokers(fake.ListenAddrs()...)
	return brokers, sender(t, brokers)
}

func sender(t *testing.T, brokers kgo.Opt) func(age time.Duration, bodies ...string) {
	producer, err := kgo.NewClient(brokers, kgo.DefaultProduceTopic(topic), kgo.AllowAutoTopicCreation())
	must(t, err)
	t.Cleanup(producer.Close)
	return func(age time.Duration, bodies ...string) {
		var records []*kgo.Record
		for _, body := range bodies {
			records = append(records, &kgo.Record{Value: []byte(body), Timestamp: time.Now().Add(-age)})
		}
		must(t, producer.ProduceSync(t.Context(), records...).FirstErr())
	}
}

func TestEveryInstanceFollowsEvenIfItStartsLate(t *testing.T) {
	t.Parallel()
	brokers, send := cluster(t)
	early := follower(t, testLog(t), brokers)
	send(40*time.Minute, `{"phase":"warm-up","epoch":"202405210900"}`)
	eventually(t, "warm-up", func() bool { return early.Gate().Config().MaxConns == 20 })
	send(30*time.Minute, `{"phase":"peak","epoch":"202405210930"}`)
	send(0, `{"phase":"peak","epoch":"202405210930"}`, `{"phase":"warm-up","epoch":"202405210900"}`, `peak`)

	for _, m := range []*config.Manager{early, follower(t, testLog(t), brokers)} {
		eventually(t, "all the messages", func() bool {
			return m.Status().Messages == config.MessageCounts{Accepted: 2, Stale: 1, Repeated: 1, Malformed: 1}
		})
		if p := m.Status().Phase; p == nil || time.Until(p.Until) > 30*time.Minute || m.Gate().Config().MaxConns != 60 {
			t.Errorf("got %+v, want the half hour that is left of the peak", p)
		}
	}
}

func TestLongTopicIsReadOnlyFromNearItsEnd(t *testing.T) {
	t.Parallel()
	brokers, send := cluster(t)
	var old []string
	for epoch := range 3000 {
		old = append(old, fmt.Sprintf(`{"phase":"peak","epoch":%d}`, epoch))
	}
	send(2*time.Hour, old...)
	m := follower(t, testLog(t), brokers)
	eventually(t, "the replay", func() bool { return m.Status().Messages == config.MessageCounts{Stale: 1000} })
	if p := m.Status().Phase; p != nil {
		t.Errorf("entered %+v, whose time is over", p)
	}
}

// warnings is a log that a test can wait on.
type warnings chan string

func (w warnings) Write(line []byte) (int, error) {
	select {
	case w <- string(line):
	default:
	}
	return len(line), nil
}

func TestMissingTopicIsLoggedAndFollowedOnceItExists(t *testing.T) {
	t.Parallel()
	fake, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, "phasse"), kfake.AllowAutoTopicCreation())
	must(t, err)
	t.Cleanup(fake.Close)
	brokers, log := kgo.SeedBrokers(fake.ListenAddrs()...), make(warnings, 1)
	m := follower(t, slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelWarn})), brokers)
	eventually(t, "a warning", func() bool { return len(log) > 0 })
	if line := <-log; !strings.Contains(line, "topic="+topic) || !strings.Contains(line, "UNKNOWN_TOPIC") {
		t.Errorf("the warning is %s", line)
	}
	sender(t, brokers)(0, `{"phase":"peak","epoch":1}`)
	eventually(t, "the peak", func() bool { return m.Gate().Config().MaxConns == 60 })
}

func TestConsumerGroupIsRefused(t *testing.T) {
	t.Parallel()
	brokers, _ := cluster(t)
	if err := kafkaphase.Follow(t.Context(), manager(t, testLog(t)), topic, brokers, kgo.ConsumerGroup("g")); err == nil || !strings.Contains(err.Error(), "one instance only") {
		t.Error(err)
	}
}

func ExampleFollow() {
	ctx := context.Background()
	var manager *config.Manager // from config.Manage
	go func() {
		if err := kafkaphase.Follow(ctx, manager, "traffic-phases", kgo.SeedBrokers("kafka:9092")); err != nil {
			slog.Error("no phase messages", "error", err)
		}
	}()
}
