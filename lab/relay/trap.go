package relay

import (
	"bytes"
	"regexp"
	"slices"
)

// Match picks a request. It is given what the client sent in one write, and
// runs under the relay's lock, so it must not call the relay.
type Match func(request []byte) bool

var commitWord = regexp.MustCompile(`(?i)\bcommit\b`)

// Commit matches a COMMIT in the PostgreSQL or the MySQL protocol.
func Commit(request []byte) bool { return commitWord.Match(request) }

// Contains matches a request with text in it. A prepared statement sends its
// SQL once and its arguments each time, so to catch the execution, match an
// argument.
func Contains(text string) Match {
	return func(request []byte) bool { return bytes.Contains(request, []byte(text)) }
}

// trap is a fault that waits for one request.
type trap struct {
	match   Match
	onReply bool // let the request through and spring on the server's answer
	cut     bool // cut the stream rather than freeze it
	sprung  chan struct{}
}

// WithholdReply lets the next matching request reach the server and freezes
// its stream when the reply comes. The channel closes at that moment, so the
// server has then acted on the request.
func (r *Relay) WithholdReply(match Match) <-chan struct{} {
	return r.set(&trap{match: match, onReply: true})
}

// DropReply is WithholdReply, but cuts the stream.
func (r *Relay) DropReply(match Match) <-chan struct{} {
	return r.set(&trap{match: match, onReply: true, cut: true})
}

// WithholdRequest freezes the stream of the next matching request before the
// server sees it, and then closes the channel.
func (r *Relay) WithholdRequest(match Match) <-chan struct{} {
	return r.set(&trap{match: match})
}

// DropRequest is WithholdRequest, but cuts the stream.
func (r *Relay) DropRequest(match Match) <-chan struct{} {
	return r.set(&trap{match: match, cut: true})
}

func (r *Relay) set(t *trap) <-chan struct{} {
	t.sprung = make(chan struct{})
	r.locked(func() { r.traps = append(r.traps, t) })
	return t.sprung
}

// takeTrapLocked removes and returns the first trap that matches, or nil.
func (r *Relay) takeTrapLocked(request []byte) *trap {
	for i, t := range r.traps {
		if t.match(request) {
			r.traps = slices.Delete(r.traps, i, i+1)
			return t
		}
	}
	return nil
}

func (t *trap) springLocked(s *stream) {
	if t.cut {
		s.cutLocked()
	} else {
		s.frozen = true
	}
	close(t.sprung)
}
