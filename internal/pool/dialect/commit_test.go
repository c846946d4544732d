package dialect

import (
	"testing"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestEverySpellingOfCommitIsKnown(t *testing.T) {
	for query, want := range map[string]bool{
		"commit": true, " /* pay */ COMMIT AND CHAIN;": true, "End": true, "prepare\ntransaction 'a'": true, "XA COMMIT 'a'": true, "xa prepare 'a'": true,
		"": false, "commits": false, "select 'commit'": false, "prepare a as select 1": false, "xa end 'a'": false, "rollback": false,
	} {
		Equal(t, query, Pgx.Commits(query), want)
	}
}
