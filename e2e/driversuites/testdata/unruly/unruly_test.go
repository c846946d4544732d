// Package unruly is a suite with a test for each way to end.
package unruly

import (
	"os"
	"testing"
	"time"
)

var leaked bool

func TestMain(m *testing.M) {
	if m.Run() != 0 || leaked {
		os.Exit(1)
	}
}

func TestHangs(*testing.T)   { time.Sleep(time.Hour) }
func TestPanics(*testing.T)  { panic("on purpose") }
func TestLeaks(*testing.T)   { leaked = true }
func TestSkips(t *testing.T) { t.Skip() }
func TestLeftOut(*testing.T) {}

func TestHalf(t *testing.T) {
	t.Run("good", func(*testing.T) {})
	t.Run("bad", func(t *testing.T) { t.Fail() })
}

func TestPasses(t *testing.T) {
	if os.Getenv("PGHOST") != "" {
		t.Error("the user's PGHOST reached the suite")
	}
}
