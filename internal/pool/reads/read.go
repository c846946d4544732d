package reads

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// read is one call.
type read struct {
	ctx     context.Context
	sql     string
	args    []any // as given, which is what a tracer sees
	profile *profile

	// pgx takes these options before the arguments proper.
	mode     pgx.QueryExecMode
	rewriter pgx.QueryRewriter
	options  int // how many of args they are
}

func newRead(ctx context.Context, sql string, args []any) read {
	r := read{ctx: ctx, sql: sql, args: args}
	for ; r.options < len(args); r.options++ {
		switch option := args[r.options].(type) {
		case pgx.QueryResultFormats, pgx.QueryResultFormatsByOID:
		case pgx.QueryExecMode:
			r.mode = option
		case pgx.QueryRewriter:
			r.rewriter = option
		default:
			return r
		}
	}
	return r
}

// keepsItsText reports whether what is sent differs from sql in its placeholders at most.
func (r *read) keepsItsText() bool {
	switch r.rewriter.(type) {
	case nil, pgx.NamedArgs, pgx.StrictNamedArgs:
		return true
	}
	return false
}

// query is one attempt at a read, on one connection.
type query struct {
	read
	text   string
	params []any
	// description is nil in the modes that describe nothing.
	description *description
	// err is why it cannot be sent.
	err error
}

// rewrite fills in q, from its read.
func (q *query) rewrite(ctx context.Context, conn *pgx.Conn) {
	q.text, q.params = q.sql, q.args[q.options:]
	if q.rewriter == nil {
		return
	}
	var err error
	if q.text, q.params, err = q.rewriter.RewriteQuery(ctx, conn, q.sql, q.params); err != nil {
		q.err = fmt.Errorf("rewrite query failed: %w", err)
	}
}

// resultFormats returns those that the caller asks for, or else pgx's choice.
func (q *query) resultFormats(fields []pgconn.FieldDescription, usual []int16) []int16 {
	formats := usual
	for _, option := range q.args[:q.options] {
		switch option := option.(type) {
		case pgx.QueryResultFormatsByOID: // which pgx prefers
			formats = make([]int16, len(fields))
			for i, f := range fields {
				formats[i] = option[f.DataTypeOID]
			}
			return formats
		case pgx.QueryResultFormats:
			formats = slices.Clone(option)
		}
	}
	return formats
}
