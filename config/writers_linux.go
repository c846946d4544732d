package config

import (
	"bytes"
	"encoding/binary"
	"path/filepath"
	"syscall"
)

// writers tells whether a file has been written to and not yet closed. No pause
// in the writing shows that: a download or a template can stall for any time.
type writers struct {
	path string
	// events is an inotify descriptor, or negative if the kernel gave none, in
	// which case no writer is seen.
	events  int
	file    int // the watch on the file that path last led to
	writing bool
}

func newWriters(path string) *writers {
	events, err := syscall.InotifyInit1(syscall.IN_CLOEXEC | syscall.IN_NONBLOCK)
	if err != nil {
		events = -1
	}
	w := &writers{path: path, events: events}
	w.active()
	return w
}

func (w *writers) close() { _ = syscall.Close(w.events) } // there may be none

func (w *writers) active() bool {
	const mask = syscall.IN_MODIFY | syscall.IN_CLOSE_WRITE | syscall.IN_MOVED_TO
	path, err := filepath.EvalSymlinks(w.path)
	if err != nil {
		return false
	}
	// Both watches are needed. The folder's reports a file made since the last call.
	// The file's reports a write from outside a container that the file is mounted
	// in. A watch that fails matches no event.
	folder, _ := syscall.InotifyAddWatch(w.events, filepath.Dir(path), mask)
	if file, _ := syscall.InotifyAddWatch(w.events, path, mask); file != w.file {
		w.file, w.writing = file, false
	}
	var buffer [4096]byte
	for {
		n, err := syscall.Read(w.events, buffer[:])
		if err != nil {
			return w.writing
		}
		for rest := bytes.NewBuffer(buffer[:n]); ; {
			var e struct {
				Watch              int32
				Mask, _, NameBytes uint32
			}
			if binary.Read(rest, binary.NativeEndian, &e) != nil {
				break
			}
			name := string(bytes.TrimRight(rest.Next(int(e.NameBytes)), "\x00"))
			if watch := int(e.Watch); watch == w.file || watch == folder && name == filepath.Base(path) || e.Mask == syscall.IN_Q_OVERFLOW {
				w.writing = e.Mask == syscall.IN_MODIFY
			}
		}
	}
}
