package watch

import (
	"crypto/sha256"
	"encoding/binary"
	"os"
	"testing"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// CgroupMount is for the tests that make a cgroup.
var CgroupMount = cgroupMount

func TestCommittedObjectIsBuiltFromTheSources(t *testing.T) {
	hash := sha256.New()
	for _, name := range []string{"bpf/kernel.h", "bpf/watch.c"} {
		source, err := os.ReadFile(name)
		Must(t, err)
		hash.Write(source)
	}
	spec, err := configure(Config{}, 0)
	Must(t, err)
	var sum uint64
	Must(t, spec.Variables["source_sum"].Get(&sum))
	if sum != binary.BigEndian.Uint64(hash.Sum(nil)) {
		t.Error("bpf/watch.o is stale: run go generate ./cmd/poolgate/internal/watch")
	}
}
