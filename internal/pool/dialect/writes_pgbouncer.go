package dialect

import (
	"errors"
	"strings"
)

// pgBouncerFailures holds parts of PgBouncer's messages, which it does not
// translate. The first that matches counts.
var pgBouncerFailures = []struct {
	text    string
	failure Failure
}{
	// The server's reasons to turn a login down for good. Newer versions quote
	// them within "server login has been failing".
	{"authentication failed", FailurePermanent},
	{"does not exist", FailurePermanent},
	{"pg_hba.conf", FailurePermanent},
	{"permission denied", FailurePermanent},
	{"not permitted to log in", FailurePermanent},

	// The client was given no server, so nothing of its statement ran.
	{"no more connections allowed", FailureConnect}, // max_client_conn
	{"client connections exceeded", FailureConnect}, // the same for one database or user
	{"server login has been failing", FailureConnect},
	{"pgbouncer cannot connect to server", FailureConnect}, // the same in older versions
	{"client_login_timeout", FailureConnect},
	{"query_wait_timeout", FailureConnect},
	{"query_timeout", FailureConnect}, // it was still waiting; compare "query timeout"
	{" is disabled", FailureConnect},  // DISABLE on the console
	{"database does not allow connections", FailureConnect},
	// These are the server's 57P03 and 53300, passed on without their codes.
	{"the database system is ", FailureConnect},
	{"too many clients already", FailureConnect},
	{"too many connections for ", FailureConnect},
	{"remaining connection slots are reserved", FailureConnect},

	{"server conn crashed?", FailureLost},
	{"server shutting down", FailureLost},
	{"pooler is shutting down", FailureLost},
	{"database configuration changed", FailureLost},
	{"connect string changed", FailureLost},
	{"database removed", FailureLost}, // KILL on the console
	{"client_idle_timeout", FailureLost},
	{"suspend_timeout", FailureLost},

	{"query timeout", FailureTimeout},
	{"transaction timeout", FailureTimeout}, // also "idle transaction timeout"
}

// PgBouncerFailure classes an error that PgBouncer raised itself, as the like
// error of a direct connection is classed. PgBouncer gives them all the code
// 08P01, a wrong password too, so only the text tells them apart. Every other
// error is [FailurePermanent]. [FailureOf] includes this.
func PgBouncerFailure(err error) Failure {
	coded, ok := errors.AsType[interface {
		error
		SQLState() string
	}](err)
	if !ok || coded.SQLState() != "08P01" {
		return FailurePermanent
	}
	message := coded.Error()
	for _, known := range pgBouncerFailures {
		if strings.Contains(message, known.text) {
			return known.failure
		}
	}
	return FailurePermanent
}
