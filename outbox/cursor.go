package outbox

import (
	"context"
	"time"

	"github.com/poolgate/poolgate/internal/write/txn"
)

const (
	// lookahead is how many more rows a relay examines while it finds rows that
	// wait behind their heads.
	lookahead = 500
	// rewindEvery is the longest that a busy relay overlooks a row behind its
	// cursor, such as one whose transaction was slow to commit.
	rewindEvery = 100 * time.Millisecond
	// cursorSlack allows for the time that a query takes to reach the server.
	cursorSlack = 5 * time.Millisecond
)

// cursor is where a relay looks for due rows. The start of the index is full of
// deleted entries until the server cleans up, and a relay that stepped over them
// in every round would slow down as it went.
type cursor struct {
	// since is when the first row of the last look fell due, by this process's clock.
	since time.Time
	// rewound is when it last looked from the start.
	rewound time.Time
	// foundWaiting is true while the due rows include some that wait behind a head.
	foundWaiting bool
}

type candidate struct {
	seq int64
	key string
	age time.Duration
}

func (c *cursor) rewind() { c.rewound = time.Time{} }

// due locks rows whose time has come. It finds none only if there are none.
func (c *cursor) due(ctx context.Context, s store, want int) (found []candidate, err error) {
	limit, asked := int64(want), time.Now()
	if c.foundWaiting {
		limit += lookahead
	}
	scan := func(r txn.Row) error {
		var (
			row               candidate
			created, due, now int64
		)
		err := r.Scan(&row.seq, &row.key, &created, &due, &now)
		row.age = time.Duration(now-created) * time.Microsecond
		if found = append(found, row); len(found) == 1 {
			c.since = asked.Add(time.Duration(due-now)*time.Microsecond - cursorSlack)
		}
		return err
	}
	if asked.Sub(c.rewound) < rewindEvery {
		err = s.query(ctx, scan, s.sql.dueSince, nil, c.since.Sub(asked).Microseconds(), limit)
		if err != nil || len(found) > 0 {
			return found, err
		}
	}
	c.since = asked
	err = s.query(ctx, scan, s.sql.due, nil, limit)
	c.rewound = time.Now()
	return found, err
}
