// Package fingerprint describes a statement by hashes alone: one for its SQL
// without the values, one for each of a few values, and bits for its tables. The
// seed is random, so no hash means anything outside the process.
//
// It reads any dialect roughly. A mistake only groups work less well.
package fingerprint

import (
	"hash/maphash"
	"strings"
	"sync/atomic"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// Only this many bytes of the SQL, or of a value, are read.
const longestSQL, longestValue = 4096, 128

var seed = maphash.MakeSeed()

type entry struct {
	text      uint64
	statement sched.Statement
}

var cache [1024]atomic.Pointer[entry]

// Of describes SQL. Its literals are its marks.
func Of(sql string) sched.Statement {
	sql = sql[:min(len(sql), longestSQL)]
	text := maphash.String(seed, sql)
	slot := &cache[text%uint64(len(cache))]
	e := slot.Load()
	if e == nil || e.text != text {
		e = &entry{text, read(sql)}
		slot.Store(e)
	}
	return e.statement
}

func mix(hash, next uint64) uint64 {
	hash = (hash ^ next) * 0x9e3779b97f4a7c15
	return hash ^ hash>>32
}

func read(sql string) (st sched.Statement) {
	var literals Values
	var tables tables
	for sql != "" {
		var token string
		var k kind
		switch token, k, sql = next(sql); k {
		case literal:
			literals.add(hashString(token))
		case word:
			hash := uint64(0)
			for i := range len(token) {
				hash = mix(hash, uint64(token[i]|' '))
			}
			st.ID = mix(st.ID, hash)
			tables.word(token, hash, sql)
		case other:
			tables.punctuation(token)
		}
	}
	st.ID, st.Tables = st.ID|1, tables.bits
	literals.Mark(&st)
	return st
}

type kind uint8

const (
	other kind = iota // punctuation, a comment or a placeholder, so that lists of any length are alike
	word
	literal
)

func next(s string) (token string, _ kind, rest string) {
	n := 0
	for n < len(s) && inWord(s[n]) {
		n++
	}
	switch c := s[0]; {
	case c == '\'':
		for n = 1; n < len(s) && s[n] != '\''; n++ {
			if s[n] == '\\' {
				n++
			}
		}
		return s[1:min(n, len(s))], literal, s[min(n+1, len(s)):]
	case strings.HasPrefix(s, "--"):
		_, rest, _ = strings.Cut(s, "\n")
		return "", other, rest
	case strings.HasPrefix(s, "/*"):
		_, rest, _ = strings.Cut(s[2:], "*/")
		return "", other, rest
	case n == 0, c == '$':
		return s[:1], other, s[max(n, 1):]
	case c <= '9':
		return s[:n], literal, s[n:]
	}
	return s[:n], word, s[n:]
}

func inWord(c byte) bool {
	return c|' ' >= 'a' && c|' ' <= 'z' || c >= '0' && c <= '9' || c == '_' || c == '$' || c >= 0x80
}
