package inspect

import (
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
)

// A Ref is a backend's id and two digests. The first stands for what the session
// holds: its transaction or, if others wait for one, a session lock, which
// outlives transactions. The second stands for the statement.
const refDigits = 6

func refDigest(text string) string {
	return fmt.Sprintf("%0*x", refDigits, crc32.ChecksumIEEE([]byte(text))&(1<<(4*refDigits)-1))
}

func (b *Backend) refStart(held string) string {
	return fmt.Sprint(b.ID, "@", refDigest(b.session+"/"+held))
}

func (b *Backend) refEnd() string { return refDigest(b.tx + "/" + b.statement) }

func (b *Backend) setRef() {
	held := b.tx
	// A transaction that stands still is the narrower of the two.
	if b.contested != "" && !b.Is(IdleInTx) {
		held = b.contested
	}
	b.Ref = b.refStart(held) + b.refEnd()
}

// lockOf returns the session lock that ref stands for, if the backend holds it.
func (b *Backend) lockOf(ref string) string {
	if i := slices.IndexFunc(b.holds, func(lock string) bool { return strings.HasPrefix(ref, b.refStart(lock)) }); i >= 0 {
		return b.holds[i]
	}
	return ""
}

// Still reports whether the backend is in the statement that ref named or, for
// Terminate, at least has its transaction or session lock.
func (b *Backend) Still(ref string, how Signal) bool {
	if ref == "" || ref == b.Ref {
		return ref != ""
	}
	locks := b.lockOf(ref) != ""
	if !locks && !strings.HasPrefix(ref, b.refStart(b.tx)) {
		return false
	}
	return how == Terminate && (locks || b.tx != "") || strings.HasSuffix(ref, b.refEnd())
}
