package activity

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestOnlyAPersonHasInnoDBListALongQueue(t *testing.T) {
	for _, c := range []struct {
		waiters         int
		unasked, listed bool
	}{{200, true, true}, {900, true, false}, {900, false, true}} {
		listed := false
		server := MySQL{Unasked: c.unasked, Query: func(_ context.Context, query string) (rows []Row, _ error) {
			switch {
			case query == myWaitCount:
				rows = []Row{{"value": fmt.Sprint(c.waiters)}}
			case query == myTransactions:
				listed = true
			case strings.Contains(query, "information_schema.processlist"):
				for id := range c.waiters {
					rows = append(rows, Row{"id": fmt.Sprint(id + 1), "command": "Query"})
				}
			}
			return rows, nil
		}}
		l := expect.Got(server.Read(t.Context()))
		expect.Equal(t, fmt.Sprintf("%+v: listed", c), listed, c.listed)
		expect.Equal(t, fmt.Sprintf("%+v: said to be unseen", c), l.TxUnseen != "", !c.listed)
	}
}
