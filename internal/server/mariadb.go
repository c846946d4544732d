package server

import (
	"context"
	"crypto/rand"
	"fmt"
	"syscall"

	"github.com/go-sql-driver/mysql"
)

// MariaDB is a throwaway MariaDB server. Its first database is "poolgate".
type MariaDB struct{ instance }

var mariaDBFolders = []string{
	"/usr/sbin", "/usr/libexec", "/usr/local/mysql/bin", "/usr/local/mysql/scripts",
	"/opt/homebrew/opt/mariadb*/bin", "/usr/local/opt/mariadb*/bin",
}

const mariaDBInit = `create database if not exists poolgate;
create user if not exists '%[1]s'@'%%' identified by '%[2]s';
grant all on *.* to '%[1]s'@'%%' with grant option;
`

// StartMariaDB starts a server and waits until it accepts a login. The error
// matches *NotInstalledError if there is none to start. ctx covers the start
// only; the caller must Close the server.
func StartMariaDB(ctx context.Context, settings Settings) (*MariaDB, error) {
	program, err := find("mariadbd", "mariadb-server", mariaDBFolders...)
	if err != nil {
		return nil, err
	}
	install, err := find("mariadb-install-db", "mariadb-server", mariaDBFolders...)
	if err != nil {
		return nil, err
	}
	m := &MariaDB{instance{
		Endpoint:    Endpoint{Protocol: MySQLProtocol, User: User, Password: rand.Text(), Database: "poolgate"},
		name:        "MariaDB",
		ping:        pingMySQL,
		stopSignal:  syscall.SIGTERM,
		crashSignal: syscall.SIGKILL,
	}}
	err = m.launch(ctx, "mysql", func() error {
		if err := m.write("init.sql", fmt.Sprintf(mariaDBInit, User, m.Password)); err != nil {
			return err
		}
		common := []string{"--no-defaults", "--datadir=" + m.path("data"), "--skip-name-resolve", "--innodb-log-file-size=8M"}
		m.argv = append([]string{program}, common...)
		for name, value := range settings.over(Settings{
			"bind_address":         host,
			"port":                 m.port,
			"socket":               m.path("sock"),
			"init_file":            m.path("init.sql"),
			"character_set_server": "utf8mb4",
			// Commits reach the OS, so they survive Crash, but are not synced.
			"innodb_flush_log_at_trx_commit": "2",
			// Aborted handshakes must not get the loopback address blocked.
			"max_connect_errors": "1000000000",
		}) {
			m.argv = append(m.argv, "--"+name+"="+value)
		}
		return m.run(ctx, append(append([]string{install}, common...), "--skip-test-db"))
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

func pingMySQL(ctx context.Context, e Endpoint) error {
	cfg, err := mysql.ParseDSN(e.DSN())
	if err != nil {
		return err
	}
	cfg.Logger = &mysql.NopLogger{}
	connector, err := mysql.NewConnector(cfg)
	if err != nil {
		return err
	}
	conn, err := connector.Connect(ctx)
	if err != nil {
		return err
	}
	return conn.Close()
}
