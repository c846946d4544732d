package activity

import (
	"fmt"
	"testing"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestRootIsTheEndOfTheChainOrSaysWhyNot(t *testing.T) {
	var l Listing
	for id, blockers := range map[uint64][]uint64{1: nil, 2: {1}, 3: {2}, 4: {5}, 5: {4}, 6: {4, 3}, 7: {UnknownBlocker}, 8: {7}, 9: {99}} {
		l.Sessions = append(l.Sessions, &Session{ID: id, Blockers: blockers, WhyUnseen: fmt.Sprint("the reason of ", id)})
	}
	byID := l.ByID()
	for id, want := range map[uint64]string{3: "1", 6: "1", 4: "the sessions wait for each other in a circle", 8: "the reason of 7", 9: MovedOn} {
		root, got := Root(byID[id], byID)
		if root != nil {
			got = fmt.Sprint(root.ID)
		}
		Equal(t, fmt.Sprint("the root of ", id), got, want)
	}
}
