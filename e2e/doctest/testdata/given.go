// Package snippet holds what the Go blocks of the manual may take as given:
// these packages, and these names.
package snippet

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/jmoiron/sqlx"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/twmb/franz-go/pkg/kgo"
	"go.etcd.io/etcd/client/v3"
	"go.opentelemetry.io/otel/sdk/metric"
	"google.golang.org/grpc"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/contrib/chi"
	"github.com/poolgate/poolgate/contrib/echo"
	"github.com/poolgate/poolgate/contrib/etcd"
	"github.com/poolgate/poolgate/contrib/gin"
	"github.com/poolgate/poolgate/contrib/grpc"
	"github.com/poolgate/poolgate/contrib/kafka"
	"github.com/poolgate/poolgate/contrib/otel"
	"github.com/poolgate/poolgate/contrib/prometheus"
	"github.com/poolgate/poolgate/fallback"
	"github.com/poolgate/poolgate/fleet"
	"github.com/poolgate/poolgate/fleet/storetest"
	"github.com/poolgate/poolgate/health"
	"github.com/poolgate/poolgate/httpgate"
	"github.com/poolgate/poolgate/idempotent"
	"github.com/poolgate/poolgate/inbound"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/metrics"
	"github.com/poolgate/poolgate/mount"
	"github.com/poolgate/poolgate/outbox"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/poolgatetest"
	"github.com/poolgate/poolgate/retry"
	"github.com/poolgate/poolgate/retry/pgxretry"
	"github.com/poolgate/poolgate/sqlgate"
	"github.com/poolgate/poolgate/vet"
)

var (
	ctx context.Context
	err error
	t   *testing.T

	dsn, ordersDSN, auditDSN, query string
	id, orders                      int
	pause                           time.Duration

	pool        *pgxgate.Pool
	shop, audit *sqlgate.Pool
	gate        *poolgate.Gate
	manager     *config.Manager
	db          *sql.DB
	conn        *sql.Conn
	tx          pgx.Tx

	table   pgx.Identifier
	columns []string
	rows    pgx.CopyFromSource

	mux      *http.ServeMux
	handler  http.Handler
	exporter metric.Exporter

	publish func(ctx context.Context, topic, id string, payload []byte) error
)

type Receipt struct{ Balance int }
