package dialect

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"
)

const firstPoll, slowestPoll = time.Millisecond, 100 * time.Millisecond

// Identity tells a session from all others.
type Identity struct {
	ID uint64
	// Client is the address that the server shows for it.
	Client string
	Kill   Killer
}

// IdentifyMySQL returns the identity of a new session, with a Killer for it. A
// connection id alone could be a stranger's behind a proxy or after a failover,
// so the Killer has the server confirm the session:
//
//   - by its client's address, if the server sees our own socket;
//   - otherwise by a lock with a random name.
//
// A proxy that shares sessions would have to stop doing so for that lock, and
// stops abandoned statements itself. Behind one there is no id and no Killer.
func IdentifyMySQL(ctx context.Context, s Session, peer Peer) (own Identity, _ error) {
	if peer.Multiplexed || isRDSProxy(peer.Server) {
		return Identity{}, nil
	}
	row, err := s.Ask(ctx, "select id, host from information_schema.processlist where id = connection_id()")
	if err == nil && len(row) == 2 {
		id, _ := strconv.ParseUint(row[0], 10, 64)
		own.ID, own.Client = id, row[1]
		// Only the ports are compared, since the host may be shown by name. Behind a
		// proxy they match only by rare chance.
		if port := portOf(row[1]); id != 0 && port != "" && port == portOf(peer.Local) {
			victim := fmt.Sprint("@poolgate_", id)
			find := fmt.Sprintf("SET %s = (SELECT id FROM information_schema.processlist WHERE id = %d AND hex(host) = '%X')", victim, id, row[1])
			own.Kill = killer(id, find, victim)
			return own, nil
		}
	}
	if row, err = s.Ask(ctx, versionCommentQuery); err != nil {
		return own, err
	}
	if comment := strings.ToLower(strings.Join(row, "")); strings.Contains(comment, "proxysql") || strings.Contains(comment, "git revision") {
		return Identity{}, nil
	}
	name := "'poolgate:" + rand.Text() + "'"
	if err := s.Exec(ctx, "DO GET_LOCK("+name+", 0)"); err != nil {
		return own, err
	}
	own.Kill = killer(own.ID, "", "IS_USED_LOCK("+name+")")
	return own, nil
}

func portOf(address string) string {
	if i := strings.LastIndexByte(address, ':'); i >= 0 {
		return address[i+1:]
	}
	return ""
}

func isRDSProxy(address string) bool {
	host, _, _ := net.SplitHostPort(strings.ToLower(address))
	return strings.Contains(host, ".proxy-") && strings.Contains(host, ".amazonaws.com")
}

// killer runs the statement find, if any, and then kills the session whose id is
// the SQL expression victim. If the control connection is replaced between the
// two, victim is NULL and no session is killed.
func killer(id uint64, find, victim string) Killer {
	return func(ctx context.Context, control Execer) error {
		// A session that has not seen its socket close survives KILL QUERY,
		// with its transaction and locks.
		kill := "KILL QUERY "
		for pause := firstPoll; ; pause = min(2*pause, slowestPoll) {
			if find != "" {
				if _, err := control.ExecContext(ctx, find); err != nil {
					return err
				}
			}
			if _, err := control.ExecContext(ctx, kill+victim); err != nil && MySQLNumber(err) != erNoSuchThread {
				return err
			} else if err != nil && !exiting(ctx, control, id) {
				return nil
			}
			kill = "KILL CONNECTION "
			time.Sleep(pause)
		}
	}
}

// exiting reports whether a killed session is still in the process list. It can
// stay there for a while after KILL has stopped finding it.
func exiting(ctx context.Context, control Execer, id uint64) bool {
	listed, err := control.ExecContext(ctx, fmt.Sprintf("SELECT id INTO @poolgate FROM information_schema.processlist WHERE id = %d AND command = 'Killed'", id))
	if err != nil {
		return false
	}
	n, _ := listed.RowsAffected() // 0 if it is not known
	return n > 0
}
