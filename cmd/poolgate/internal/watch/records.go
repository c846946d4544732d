package watch

import (
	"bytes"
	"net/netip"
	"time"
)

// The types and constants below mirror those of bpf/watch.c, byte for byte.

type endpoint struct {
	Addr [16]byte
	Port uint32
}

func (e endpoint) addrPort() netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16(e.Addr).Unmap(), uint16(e.Port))
}

type flow struct {
	To   endpoint
	PID  uint32
	Name [16]byte
}

func (f flow) name() string {
	name, _, _ := bytes.Cut(f.Name[:], []byte{0})
	return string(name)
}

type eventKind uint32

const (
	started eventKind = iota
	connected
	failed
	noPort
	closed
	aborted
	fused
)

type event struct {
	Flow    flow
	Elapsed time.Duration // since the connect; 0 if that was not seen
	Kind    eventKind
	Errno   uint32
}

// held is one file descriptor of an outgoing connection.
type held struct {
	Flow           flow
	Inode          uint64
	Netns          uint32
	State, Blocked uint16
}

// bound is a listener, or a socket that takes up a local port.
type bound struct {
	From, To                      endpoint
	State, Queued, Backlog, Drops uint32
}

// The kernel's TCP states.
const (
	stateEstablished = 1
	stateSynSent     = 2
	stateTimeWait    = 6
	stateCloseWait   = 8
	stateListen      = 10
)

// sample is the state at one moment. Its counters only grow.
type sample struct {
	held        []held
	bound       []bound
	netns       uint32
	ownPIDs     bool // the command has a PID namespace other than the host's
	cgroupGone  bool
	portRange   int
	overflows   uint64
	lost        uint64
	fuseOpen    int64
	fuseRefused uint64
}
