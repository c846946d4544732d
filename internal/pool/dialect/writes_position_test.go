package dialect

import (
	"errors"
	"strings"
	"testing"
)

func TestGTIDPositions(t *testing.T) {
	mariaDB := func(text string) (Position, error) {
		latest, earlier, _ := strings.Cut(text, " after ")
		return parseMariaDBPosition(latest, earlier)
	}
	for _, c := range []struct {
		parse            func(string) (Position, error)
		replica, primary string
		covers, exceeds  bool
	}{
		{mariaDB, "0-1-9,1-1-5", "0-1-9,1-1-5", true, false},
		{mariaDB, "0-1-10", "0-1-9,1-1-5", false, true},
		{mariaDB, "", "0-1-1", false, false},
		{mariaDB, "0-1-20", "0-2-12 after 0-1-9,0-2-12", false, true}, // follows the dead primary
		{mariaDB, "0-1-10", "0-2-12 after 0-1-9,0-2-12", false, true},
		{mariaDB, "0-1-9", "0-2-12 after 0-1-9,0-2-12", false, false},
		{mariaDB, "0-2-12", "0-2-12,0-1-9 after 0-1-9,0-2-12", true, false},
		{mariaDB, "0-1-8", "0-2-3,0-1-9", false, false}, // promoted, and has not written yet
		{mariaDB, "0-1-9", "0-2-3,0-1-9", true, false},
		{parseMySQLPosition, "a:1-10,\nb:1", "a:1-9,\nb:1", true, true},
		{parseMySQLPosition, "a:1-9,\nown:1", "a:1-9", true, false},
		{parseMySQLPosition, "a:1-4:6-9", "a:1-9", false, false}, // applied out of order
		{parseMySQLPosition, "a:1-4:6-10", "a:1-4:6-9", true, true},
		{parseMySQLPosition, "a:1-9", "a:1-9:tag:1-2", false, false},
		{parseMySQLPosition, "a:1-9:tag:1-3", "a:1-9:tag:1-2", true, true},
	} {
		replica, errReplica := c.parse(c.replica)
		primary, errPrimary := c.parse(c.primary)
		covers, exceeds := replica.Covers(primary), replica.Exceeds(primary)
		if err := errors.Join(errReplica, errPrimary); err != nil || covers != c.covers || exceeds != c.exceeds {
			t.Errorf("%q against %q: covers %t, exceeds %t, %v; want %t, %t", c.replica, c.primary, covers, exceeds, err, c.covers, c.exceeds)
		}
	}
	for _, parse := range []func(string) (Position, error){mariaDB, parseMySQLPosition} {
		if _, err := parse("garbage"); err == nil {
			t.Error("garbage was read as a position")
		}
	}
}
