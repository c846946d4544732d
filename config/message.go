package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"time"
)

const maxMessageSize = 4 << 10

// Message announces a phase.
type Message struct {
	// Body is up to 4 KiB of JSON such as {"phase":"peak","epoch":"202405210930"}. The
	// epoch is a whole number, quoted or not, that never falls. Other keys are ignored.
	Body []byte
	// Sent is when it was published, from which the phase's time counts. Zero,
	// or a time to come, means now.
	Sent time.Time
}

// MessageCounts says what became of phase messages.
type MessageCounts struct {
	Accepted uint64 `json:"accepted"`
	// Stale ones had an earlier epoch than the last, or came after their phase's
	// time was over, or were sent before a later switch through the API.
	Stale uint64 `json:"stale"`
	// Repeated ones had the epoch and the phase of one before.
	Repeated uint64 `json:"repeated"`
	// Malformed ones could not be read, or named no phase of the file.
	Malformed uint64 `json:"malformed"`
}

type messages struct {
	counts MessageCounts
	epoch  uint64
	// lengthKnown is true once two epochs have had the same number of digits.
	lengthKnown bool
	// seen is the phases of the latest epoch. An epoch may name a whole event,
	// from warm-up to cool-down.
	seen   []string
	warned time.Time
}

// Announce takes messages from a bus, oldest first. Only the phase that is
// left at the end is entered, so an instance that starts late can replay them all.
func (m *Manager) Announce(batch ...Message) {
	m.mu.Lock()
	defer m.unlock()
	for _, m := range m.managers {
		m.announceAllLocked(batch)
	}
}

func (m *Manager) announceAllLocked(batch []Message) {
	ms := &m.phases.messages
	for _, message := range batch {
		err := m.announceLocked(message)
		if err == nil {
			continue
		}
		if ms.counts.Malformed++; time.Since(ms.warned) >= time.Minute {
			ms.warned = time.Now()
			m.recordLocked(slog.LevelWarn, "ignored a phase message", err.Error(), Author{})
		}
	}
	m.settleLocked()
}

func (m *Manager) announceLocked(message Message) error {
	name, epoch, err := parseMessage(message.Body)
	if err != nil {
		return err
	}
	lasts, err := m.lastsLocked(name)
	if err != nil {
		return err
	}
	ms := &m.phases.messages
	// A digit too many in a timestamp would make every later message stale. The
	// typo may be in the first one that this instance reads.
	least, most := min(epoch, ms.epoch), max(epoch, ms.epoch)
	otherLength := least >= 1e9 && most/5 >= least
	ms.lengthKnown = ms.lengthKnown || least >= 1e9 && least != most && !otherLength
	switch {
	case otherLength && !ms.lengthKnown:
		ms.epoch, ms.seen = epoch, nil
	case otherLength && epoch > ms.epoch:
		return fmt.Errorf("epoch %d has more digits than the last, %d", epoch, ms.epoch)
	case epoch < ms.epoch:
		ms.counts.Stale++
		return nil
	case epoch > ms.epoch:
		ms.epoch, ms.seen = epoch, nil
	case slices.Contains(ms.seen, name):
		ms.counts.Repeated++
		return nil
	}
	ms.seen = append(ms.seen, name)

	now := time.Now()
	sent, last := earlier(now, message.Sent), &m.phases.announced
	// Within an epoch only the time of sending gives the order.
	if last.Since.After(sent) && (last.Source == "api" || len(ms.seen) > 1) {
		ms.counts.Stale++
		return nil
	}
	// A message whose own phase has already run out still ends the phase before it.
	*last = ActivePhase{Name: name, Source: "message", Since: sent, Until: sent.Add(lasts)}
	if name != Normal && !now.Before(last.Until) {
		ms.counts.Stale++
	} else {
		ms.counts.Accepted++
	}
	return nil
}

func parseMessage(body []byte) (phase string, epoch uint64, err error) {
	if len(body) > maxMessageSize {
		return "", 0, fmt.Errorf("it has %d bytes; the limit is %d", len(body), maxMessageSize)
	}
	var fields struct {
		Phase string      `json:"phase"`
		Epoch json.Number `json:"epoch"`
	}
	if err := json.Unmarshal(bytes.TrimPrefix(body, []byte("\ufeff")), &fields); err != nil {
		return "", 0, fmt.Errorf(`want JSON such as {"phase":"peak","epoch":"202405210930"}: %.200w`, err)
	}
	if epoch, err = strconv.ParseUint(fields.Epoch.String(), 10, 64); err != nil || fields.Phase == "" {
		return "", 0, errors.New(`want a "phase", and an "epoch" that is a whole number`)
	}
	return fields.Phase, epoch, nil
}
