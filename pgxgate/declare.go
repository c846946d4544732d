package pgxgate

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/poolgate/poolgate/internal/gate/fingerprint"
	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/stack"
)

// declare shows the gate a statement of a holder that came through Pgx(). pgx has
// its connection by now, so the statement cannot go back to wait. l may be nil.
func (l *link) declare(ctx context.Context, sql string, args []any, recourse sched.Recourse) {
	if l == nil {
		return
	}
	holder := l.holder.Load()
	if holder == nil {
		return
	}
	lease := holder.ticket.Lease
	switch entry := lease.Entry(); {
	case entry == stack.Held && !l.inTx.Load(), sql == "commit", isRollback(sql): // every transaction has these
		return
	case entry == stack.Pin:
		recourse = sched.Run
	}
	_, _ = lease.Declare(ctx, statementOf(sql, args), recourse) // the statement's limit asks for the refusal
}

func statementOf(sql string, args []any) sched.Statement {
	statement := fingerprint.Of(sql)
	var values fingerprint.Values
	for _, arg := range args {
		named, _ := arg.(pgx.NamedArgs)
		for _, value := range named {
			values.Add(value)
		}
		values.Add(arg)
	}
	values.Mark(&statement)
	return statement
}

func isRollback(sql string) bool { return strings.HasPrefix(sql, "rollback") }
