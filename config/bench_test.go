package config_test

import (
	"testing"

	"github.com/poolgate/poolgate/internal/testkit/busygate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// BenchmarkReload is all that a changed file costs once it has been read.
func BenchmarkReload(b *testing.B) {
	busygate.Sizes(b, func(b *testing.B, scale int) {
		m, texts := busygate.New(b, scale), [][]byte{busygate.File(scale, 900), busygate.File(scale, 1000)}
		for i := 0; b.Loop(); i++ {
			Must(b, m.Apply(texts[i%2], by))
		}
	})
}
