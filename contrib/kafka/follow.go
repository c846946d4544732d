// Package kafkaphase switches a gate's phase by messages on a Kafka topic, such
// as {"phase":"peak","epoch":"202405210930"}.
package kafkaphase

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/time/rate"

	"github.com/poolgate/poolgate/config"
)

const (
	// replayed is how far back in each partition an instance starts.
	replayed  = 1000
	warnEvery = time.Minute
)

// Follow hands the messages of a topic to m until ctx ends, and then returns
// nil. The options give the brokers and credentials. It begins with the latest
// messages of the past, so an instance that starts late finds the current phase.
//
// It joins no consumer group, since every instance needs every message. While
// the brokers are away or the topic does not exist, it logs and keeps trying, and
// the phase ends when its time is up.
// The error is for options that cannot work.
func Follow(ctx context.Context, m *config.Manager, topic string, options ...kgo.Opt) error {
	if topic == "" {
		return errors.New("kafkaphase: the topic is empty")
	}
	w := &warner{manager: m, topic: topic, sometimes: rate.Sometimes{Interval: warnEvery}}
	start := kgo.NewOffset().AtEnd().Relative(-replayed)
	client, err := kgo.NewClient(append(slices.Clip(options),
		kgo.ConsumeTopics(topic), kgo.ConsumeStartOffset(start), kgo.ConsumeResetOffset(start),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.WithHooks(w),
		kgo.KeepRetryableFetchErrors(), // a topic that does not exist is one
	)...)
	if err != nil {
		return fmt.Errorf("kafkaphase: %w", err)
	}
	defer client.Close()
	if client.OptValue(kgo.ConsumerGroup) != "" {
		return errors.New("kafkaphase: a consumer group would give each message to one instance only; leave out kgo.ConsumerGroup")
	}
	for {
		fetches := client.PollFetches(ctx)
		if ctx.Err() != nil || fetches.IsClientClosed() {
			return nil
		}
		fetches.EachError(func(_ string, _ int32, err error) { w.warn(err) })
		m.Announce(inOrder(fetches)...)
	}
}

// inOrder merges the partitions by time. Within one, the log's order stands
// whatever the producers' clocks said.
func inOrder(fetches kgo.Fetches) []config.Message {
	var messages []config.Message
	fetches.EachPartition(func(p kgo.FetchTopicPartition) {
		var latest time.Time
		for _, record := range p.Records {
			if record.Timestamp.After(latest) {
				latest = record.Timestamp
			}
			messages = append(messages, config.Message{Body: record.Value, Sent: latest})
		}
	})
	slices.SortStableFunc(messages, func(a, b config.Message) int { return a.Sent.Compare(b.Sent) })
	return messages
}

type warner struct {
	manager   *config.Manager
	topic     string
	sometimes rate.Sometimes
}

// OnBrokerConnect hears of failed dials, which a poll never returns.
func (w *warner) OnBrokerConnect(_ kgo.BrokerMetadata, _ time.Duration, _ net.Conn, err error) {
	w.warn(err)
}

func (w *warner) warn(err error) {
	// The client mends the others that can be retried, such as a change of leader.
	missing := errors.Is(err, kerr.UnknownTopicOrPartition) || errors.Is(err, kerr.UnknownTopicID)
	if err == nil || errors.Is(err, context.Canceled) || kerr.IsRetriable(err) && !missing {
		return
	}
	w.sometimes.Do(func() {
		cmp.Or(w.manager.Gate().Config().Logger, slog.Default()).Warn("poolgate: cannot read phase messages", "topic", w.topic, "error", err)
	})
}
