package server

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/go-sql-driver/mysql"
)

// MariaDB is a throwaway MariaDB server, or a MySQL one if IsMySQL. Its first
// database is "poolgate".
type MariaDB struct {
	instance
	product  *mysqlProduct
	settings Settings
}

// mysqlProduct is what differs between MariaDB and MySQL.
type mysqlProduct struct {
	name string
	// programs returns the server, and the command that fills its data folder.
	programs func() (server string, install []string, err error)
	// storage is given to both of those.
	storage  []string
	defaults Settings

	follow    string // %[1]s host, %[2]s port, %[3]s user, %[4]s password
	committed string // selects the GTIDs that a primary has
	applied   string // waits for the GTIDs in ?, for ? seconds, and selects 0 if they came
}

var mariaDBFolders = []string{
	"/usr/sbin", "/usr/libexec", "/usr/local/mysql/bin", "/usr/local/mysql/scripts",
	"/opt/homebrew/opt/mariadb*/bin", "/usr/local/opt/mariadb*/bin",
}

var mariaDBProduct = &mysqlProduct{
	name: "MariaDB",
	programs: func() (string, []string, error) {
		server, err := find("mariadbd", "mariadb-server", mariaDBFolders...)
		if err != nil {
			return "", nil, err
		}
		install, err := find("mariadb-install-db", "mariadb-server", mariaDBFolders...)
		return server, []string{install, "--no-defaults", "--skip-test-db"}, err
	},
	storage:  []string{"--innodb-log-file-size=8M"},
	defaults: Settings{"log_slave_updates": "ON"},
	follow: `change master to master_host = '%[1]s', master_port = %[2]s, master_user = '%[3]s', master_password = '%[4]s',
		master_connect_retry = 1, master_use_gtid = slave_pos`,
	committed: "select @@global.gtid_binlog_pos",
	applied:   "select master_gtid_wait(?, ?)",
}

var oracleMySQLProduct = &mysqlProduct{
	name: "MySQL",
	programs: func() (string, []string, error) {
		server, err := findInSet("mysql", "mysqld")
		return server, []string{server, "--no-defaults", "--initialize-insecure"}, err
	},
	storage: []string{"--innodb-redo-log-capacity=32M", "--innodb-flush-method=nosync", "--innodb-doublewrite=OFF"},
	defaults: Settings{
		"mysqlx":                   "OFF",
		"sync_binlog":              "0",
		"gtid_mode":                "ON",
		"enforce_gtid_consistency": "ON",
	},
	follow: `change replication source to source_host = '%[1]s', source_port = %[2]s, source_user = '%[3]s', source_password = '%[4]s',
		source_connect_retry = 1, source_retry_count = 86400, source_auto_position = 1, get_source_public_key = 1`,
	committed: "select @@global.gtid_executed",
	applied:   "select wait_for_executed_gtid_set(?, ?)",
}

// mysqlInit runs at every start. It is not logged, since a replica runs it too.
const mysqlInit = `set sql_log_bin = 0;
create database if not exists poolgate;
create user if not exists '%[1]s'@'%%' identified by '%[2]s';
grant all on *.* to '%[1]s'@'%%' with grant option;
`

// StartMariaDB starts a server and waits until it accepts a login. The error
// matches *NotInstalledError if there is none to start. ctx covers the start
// only; the caller must Close the server.
func StartMariaDB(ctx context.Context, settings Settings) (*MariaDB, error) {
	product := mariaDBProduct
	if IsMySQL() {
		product = oracleMySQLProduct
	}
	return startMySQL(ctx, product, rand.Text(), settings)
}

func startMySQL(ctx context.Context, product *mysqlProduct, password string, settings Settings, flags ...string) (*MariaDB, error) {
	program, install, err := product.programs()
	if err != nil {
		return nil, err
	}
	m := &MariaDB{product: product, settings: maps.Clone(settings), instance: instance{
		Endpoint:    Endpoint{Protocol: MySQLProtocol, User: User, Password: password, Database: "poolgate"},
		name:        product.name,
		ping:        pingMySQL,
		stopSignal:  syscall.SIGTERM,
		crashSignal: syscall.SIGKILL,
	}}
	err = m.launch(ctx, "mysql", func() error {
		if err := m.write("init.sql", fmt.Sprintf(mysqlInit, User, m.Password)); err != nil {
			return err
		}
		common := append([]string{"--datadir=" + m.path("data"), "--skip-name-resolve"}, product.storage...)
		m.argv = slices.Concat([]string{program, "--no-defaults"}, common, flags)
		for name, value := range settings.over(product.defaults.over(Settings{
			"bind_address":         host,
			"port":                 m.port,
			"server_id":            m.port,
			"socket":               m.path("sock"),
			"init_file":            m.path("init.sql"),
			"character_set_server": "utf8mb4",
			// Commits reach the OS, so they survive Crash, but are not synced.
			"innodb_flush_log_at_trx_commit": "2",
			// Aborted handshakes must not get the loopback address blocked.
			"max_connect_errors": "1000000000",
		})) {
			m.argv = append(m.argv, "--"+name+"="+value)
		}
		return m.run(ctx, append(install, common...))
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

// withMySQL runs work on a pool that lasts only as long.
func withMySQL(e Endpoint, work func(*sql.DB) error) error {
	cfg, err := mysql.ParseDSN(e.DSN())
	if err != nil {
		return err
	}
	cfg.Logger = &mysql.NopLogger{}
	connector, err := mysql.NewConnector(cfg)
	if err != nil {
		return err
	}
	db := sql.OpenDB(connector)
	defer db.Close()
	return work(db)
}

func pingMySQL(ctx context.Context, e Endpoint) error {
	return withMySQL(e, func(db *sql.DB) error { return db.PingContext(ctx) })
}
