package inspect

import (
	"hash/maphash"
	"strings"
)

var digestSeed = maphash.MakeSeed()

func digest(query string, postgres bool) uint64 {
	if query == "" || postgres && strings.Contains(query, "$1") || !postgres && strings.Contains(query, "?") {
		return 0
	}
	return maphash.String(digestSeed, query)
}
