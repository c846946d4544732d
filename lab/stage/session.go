package stage

import (
	"database/sql"
	"time"

	"github.com/poolgate/poolgate/lab/server"
)

// Session returns one connection that has run the statements. Unlike a pool, it
// does not hide that its session was ended.
func (s *Stage) Session(e server.Endpoint, statements ...string) *sql.Conn {
	s.T.Helper()
	conn, err := s.Pool(e).Conn(s.T.Context())
	s.Must(err)
	s.T.Cleanup(func() { _ = conn.Close() }) // its session may have been ended
	for _, statement := range statements {
		s.Must(<-s.Start(conn, statement))
	}
	return conn
}

// Pick returns the statement that suits the server.
func (s *Site) Pick(postgres, mysql string) string {
	if s.IsPostgres() {
		return postgres
	}
	return mysql
}

// Await returns a statement's result, and fails the test if none comes.
func (s *Stage) Await(result <-chan error) error {
	s.T.Helper()
	select {
	case err := <-result:
		return err
	case <-time.After(30 * time.Second):
		s.T.Fatal("a statement is still blocked")
		return nil
	}
}

// Bystanders are sessions and statements that an action must leave alone.
type Bystanders struct {
	Sessions   []*sql.Conn
	Statements []<-chan error
}

// Bystanders starts a report, an open transaction and an idle session, all in nobody's way.
func (s *Stage) Bystanders() *Bystanders {
	return &Bystanders{
		Sessions:   []*sql.Conn{s.Session(s.Monitor), s.Session(s.Monitor, "begin", "select 1")},
		Statements: []<-chan error{s.Start(s.Session(s.Monitor), s.Sleep(5*time.Minute))},
	}
}

// Spared fails the test if any of the bystanders was stopped.
func (s *Stage) Spared(b *Bystanders) {
	s.T.Helper()
	for i, conn := range b.Sessions {
		if err := s.Await(s.Start(conn, "select 1")); err != nil {
			s.T.Errorf("bystander session %d was ended: %v", i, err)
		}
	}
	for i, result := range b.Statements {
		if len(result) > 0 {
			s.T.Errorf("bystander statement %d ended: %v", i, <-result)
		}
	}
}
