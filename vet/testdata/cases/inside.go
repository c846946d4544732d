package cases

import (
	"context"
	"database/sql"
	"net"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"
	"github.com/poolgate/poolgate/pgxgate"
	"google.golang.org/grpc"

	"example.com/shop/helper"
)

func (s *store) count() { _ = s.db.QueryRow("q").Scan() }

func (s *store) insert(tx *sql.Tx) {
	if tx == nil {
		_, _ = s.db.Exec("q")
	} else {
		_, _ = tx.Exec("q")
	}
}

func (s *store) nested(another *store) {
	s.count()
	tx, err := s.db.Begin()
	if err != nil {
		s.count()
		return
	}
	defer tx.Rollback()
	_, _ = s.db.Exec("q") // want nested: Exec takes a second connection from the same pool inside the transaction begun at line 31
	s.count()             // want nested: count takes
	_ = helper.Run(s.db)  // want nested: Run takes
	_ = helper.Run(tx)
	s.insert(tx)
	another.count()
	_, _ = s.other.Exec("q")
	_ = s.db.Stats()
	go s.count()
	_ = tx.Commit()
	s.count()
}

func nestedThroughGlobal() {
	tx, _ := helper.Global.Begin()
	defer func() { _ = tx.Rollback() }()
	helper.Audit() // want nested: Audit takes
}

func nestedInSqlx(db *sqlx.DB) {
	tx := db.MustBegin()
	_ = db.Get(nil, "q") // want nested: Get takes
	_, _ = db.Exec("q")  // want nested: Exec takes
	_ = tx.Commit()
	_, _ = db.Exec("q")
}

func nestedInCallback(ctx context.Context, pool, other *pgxpool.Pool) error {
	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		_, _ = other.Exec(ctx, "q")
		_, err := pool.Exec(ctx, "q") // want nested: Exec takes
		return err
	})
}

func nestedAcrossHandles(ctx context.Context, pool *pgxgate.Pool) {
	tx, _ := pool.Pgx().Begin(ctx)
	defer tx.Rollback(ctx)
	_, _ = pool.DB().Exec("q") // want nested: Exec takes
}

// A pgx.Conn is the transaction's own connection.
func singleConnection(ctx context.Context, conn *pgx.Conn) {
	tx, _ := conn.Begin(ctx)
	defer tx.Rollback(ctx)
	_, _ = conn.Exec(ctx, "q")
}

type bank interface {
	Pay(context.Context, ...grpc.CallOption) error
}

func waits(ctx context.Context, db *sql.DB, client *http.Client, b bank) {
	tx, _ := db.Begin()
	defer tx.Rollback()
	time.Sleep(time.Second)    // want wait: sleep (time.Sleep)
	<-time.After(time.Second)  // want wait: sleep (time.After)
	_, _ = client.Do(nil)      // want wait: network call (HTTP Do)
	_, _ = net.Dial("tcp", "") // want wait: network call (net.Dial)
	_ = b.Pay(ctx)             // want wait: network call (gRPC Pay)
	helper.Charge()            // want wait: network call (HTTP Post) in Charge
	waitsInGiven(tx)
	go helper.Charge()
	_, _ = http.NewRequest("GET", "url", nil)
	_ = tx.Commit()
	helper.Charge()
}

func waitsInGiven(tx *sql.Tx) {
	time.Sleep(time.Second) // want wait: that this function is given
}

func backsOffBetweenAttempts(db *sql.DB) {
	for range 3 {
		tx, err := db.Begin()
		if err == nil {
			if helper.Insert(tx) != nil {
				helper.Abort(tx)
			} else if tx.Commit() == nil {
				return
			}
		}
		time.Sleep(time.Second)
	}
}
