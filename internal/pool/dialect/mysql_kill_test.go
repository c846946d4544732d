package dialect

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"strings"
	"testing"
)

// MySQLError has the name and the field by which the driver's error is known.
type MySQLError struct{ Number uint16 }

func (*MySQLError) Error() string { return "server error" }

// slowExit is a server on which KILL finds no session, while the process list
// shows it this many more times.
type slowExit int

func (s *slowExit) ExecContext(_ context.Context, query string, _ ...any) (sql.Result, error) {
	if strings.HasPrefix(query, "KILL") {
		return nil, &MySQLError{erNoSuchThread}
	}
	listed := min(*s, 1)
	*s -= listed
	return driver.RowsAffected(listed), nil
}

func TestKillWaitsUntilTheSessionIsNoLongerListed(t *testing.T) {
	server := slowExit(3)
	if err := killer(7, "", "IS_USED_LOCK('x')")(t.Context(), &server); err != nil || server > 0 {
		t.Errorf("got %v with %d listings to go; want nil and none", err, server)
	}
}
