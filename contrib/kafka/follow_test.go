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
	"github.com/poolgate/poolgate/internal/testdb"
)

const topic = "phases"

func manager(t *testing.T) *config.Manager {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 10, Logger: slog.New(slog.NewTextHandler(t.Output(), nil))})
	if err != nil {
		t.Fatal(err)
	}
	m, err := config.Manage(gate, config.Options{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(m.Close)
	text := "phases: {warm-up: {lasts: 1h, settings: {max_conns: 20}}, peak: {lasts: 1h, settings: {max_conns: 60}}}"
	if err := m.Apply([]byte(text), config.Author{Owner: "test", Reason: "test"}); err != nil {
		t.Fatal(err)
	}
	return m
}

func follower(t *testing.T, brokers kgo.Opt) *config.Manager {
	m := manager(t)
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
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(fake.Close)
	brokers = kgo.SeedBrokers(fake.ListenAddrs()...)
	producer, err := kgo.NewClient(brokers, kgo.DefaultProduceTopic(topic))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(producer.Close)
	return brokers, func(age time.Duration, bodies ...string) {
		var records []*kgo.Record
		for _, body := range bodies {
			records = append(records, &kgo.Record{Value: []byte(body), Timestamp: time.Now().Add(-age)})
		}
		if err := producer.ProduceSync(t.Context(), records...).FirstErr(); err != nil {
			t.Fatal(err)
		}
	}
}

func TestEveryInstanceFollowsEvenIfItStartsLate(t *testing.T) {
	t.Parallel()
	brokers, send := cluster(t)
	early := follower(t, brokers)
	send(40*time.Minute, `{"phase":"warm-up","epoch":"202405210900"}`)
	testdb.Eventually(t, "warm-up", func() bool { return early.Gate().Config().MaxConns == 20 })
	send(30*time.Minute, `{"phase":"peak","epoch":"202405210930"}`)
	send(0, `{"phase":"peak","epoch":"202405210930"}`, `{"phase":"warm-up","epoch":"202405210900"}`, `peak`)

	for _, m := range []*config.Manager{early, follower(t, brokers)} {
		testdb.Eventually(t, "all the messages", func() bool {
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
	m := follower(t, brokers)
	testdb.Eventually(t, "the replay", func() bool { return m.Status().Messages == config.MessageCounts{Stale: 1000} })
	if p := m.Status().Phase; p != nil {
		t.Errorf("entered %+v, whose time is over", p)
	}
}

func TestConsumerGroupIsRefused(t *testing.T) {
	t.Parallel()
	brokers, _ := cluster(t)
	if err := kafkaphase.Follow(t.Context(), manager(t), topic, brokers, kgo.ConsumerGroup("g")); err == nil || !strings.Contains(err.Error(), "one instance only") {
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
