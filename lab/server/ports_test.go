package server

import (
	"testing"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestAPortStaysReservedWhileNothingListensOnIt(t *testing.T) {
	var mine, other ports
	port := Got(mine.reserve())
	if other.claim(port) == nil {
		t.Error("a second server got the same port")
	}
	Must(t, mine.release())
	Must(t, other.claim(port))
	Must(t, other.release())
}
