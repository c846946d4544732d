package wallet

import (
	"context"
	"encoding/json"
	"errors"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/fallback"
	"github.com/poolgate/poolgate/idempotent"
	"github.com/poolgate/poolgate/outbox"
	"github.com/poolgate/poolgate/retry"
)

// A new database has the accounts 1 to Accounts, each with OpeningBalance cents.
const (
	Accounts       = 10_000
	OpeningBalance = 100_000
)

var errNoAccount = errors.New("no such account")

type account struct {
	ID      int64 `json:"id"`
	Balance int64 `json:"balance"`
	Stale   bool  `json:"stale,omitempty" db:"-"`
}

type transfer struct {
	From   int64 `json:"from"`
	To     int64 `json:"to"`
	Amount int64 `json:"amount"`
}

// A declined transfer is a result, not an error, so that its key remembers it.
type receipt struct {
	Declined bool  `json:"declined,omitempty"`
	Balance  int64 `json:"balance"` // of the payer
}

func createAccounts(ctx context.Context, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, `
		SELECT pg_advisory_xact_lock(hashtext('wallet_accounts'));
		CREATE TABLE IF NOT EXISTS wallet_accounts (id bigint PRIMARY KEY, balance bigint NOT NULL CHECK (balance >= 0))`)
	if err != nil {
		return err
	}
	_, err = tx.Exec(ctx, `INSERT INTO wallet_accounts SELECT generate_series(1, $1::int), $2::bigint ON CONFLICT DO NOTHING`, Accounts, OpeningBalance)
	return err
}

// transfer moves the money, stores the key and writes the event in one transaction.
func (s *Service) transfer(ctx context.Context, tenant, key string, t transfer) (receipt, bool, error) {
	payload, err := json.Marshal(t)
	if err != nil {
		return receipt{}, false, err
	}
	request := idempotent.Request{Key: key, Scope: "tenant " + tenant, Payload: payload}
	result, replayed, err := idempotent.Do(ctx, s.keys, request, func(ctx context.Context, tx pgx.Tx) (receipt, error) {
		r, err := s.move(ctx, tx, t)
		if err != nil || r.Declined {
			return r, err
		}
		return r, s.events.Add(ctx, tx, outbox.Message{Topic: "transfers", Key: strconv.FormatInt(t.From, 10), Payload: payload})
	})
	// A refused transfer leaves the cache alone, since that is when it is needed.
	if err == nil || errors.Is(err, retry.ErrOutcomeUnknown) {
		s.balances.Invalidate(t.From)
		s.balances.Invalidate(t.To)
	}
	return result, replayed, err
}

func (s *Service) move(ctx context.Context, tx pgx.Tx, t transfer) (receipt, error) {
	// Locking in the order of ids keeps opposite transfers from deadlocking.
	rows, _ := tx.Query(ctx, `SELECT id, balance FROM wallet_accounts WHERE id IN ($1, $2) ORDER BY id FOR UPDATE`, t.From, t.To)
	pair, err := pgx.CollectRows(rows, pgx.RowToStructByName[account])
	if err != nil {
		return receipt{}, err
	}
	if len(pair) != 2 {
		return receipt{}, errNoAccount
	}
	payer := pair[0]
	if payer.ID != t.From {
		payer = pair[1]
	}
	if payer.Balance < t.Amount {
		return receipt{Declined: true, Balance: payer.Balance}, nil
	}
	_, err = tx.Exec(ctx, `
		UPDATE wallet_accounts SET balance = balance + CASE id WHEN $2 THEN $3::bigint ELSE -$3::bigint END
		FROM pg_sleep($4) WHERE id IN ($1, $2)`, t.From, t.To, t.Amount, s.cfg.TransferDelay.Seconds())
	return receipt{Balance: payer.Balance - t.Amount}, err
}

func loadBalance(ctx context.Context, db *pgxpool.Pool, id int64) (balance int64, err error) {
	err = db.QueryRow(ctx, `SELECT balance FROM wallet_accounts WHERE id = $1`, id).Scan(&balance)
	return balance, err
}

// account may be a second old, or a minute old if the alternative is an error.
func (s *Service) account(ctx context.Context, id int64) (account, error) {
	item, err := s.balances.Get(ctx, id, fallback.Freshness{MaxAge: time.Second, MaxStale: time.Minute})
	if errors.Is(err, pgx.ErrNoRows) {
		err = errNoAccount
	}
	return account{ID: id, Balance: item.Value, Stale: item.Stale}, err
}

// export reads everything before it returns, so that a slow client holds no connection.
func (s *Service) export(ctx context.Context) (all []account, err error) {
	err = s.reads.Read(ctx, 10*time.Second, func(ctx context.Context, db *pgxpool.Pool) error {
		rows, _ := db.Query(ctx, `
			SELECT id, balance FROM wallet_accounts WHERE (SELECT true FROM pg_sleep($1)) ORDER BY id`, s.cfg.ExportDelay.Seconds())
		all, err = pgx.CollectRows(rows, pgx.RowToStructByName[account])
		return err
	})
	return all, err
}
