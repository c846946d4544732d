//go:build unix

package server_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

func check(t *testing.T, err error) {
	t.Helper()
	if _, ok := errors.AsType[*server.NotInstalledError](err); ok {
		testdb.Missing(t, err)
	}
	Must(t, err)
}

// useTempDir points TMPDIR at a directory that, unlike t.TempDir, the servers'
// accounts can enter. It returns a test for the directory being empty.
func useTempDir(t *testing.T) (empty func() bool) {
	dir, err := os.MkdirTemp("", "poolgate-test-")
	check(t, err)
	t.Cleanup(func() { check(t, os.RemoveAll(dir)) })
	check(t, os.Chmod(dir, 0o755))
	t.Setenv("TMPDIR", dir)
	return func() bool {
		entries, err := os.ReadDir(dir)
		check(t, err)
		return len(entries) == 0
	}
}

func TestFailedStartNamesTheCauseAndLeavesNothing(t *testing.T) {
	empty := useTempDir(t)
	_, err := server.StartPostgres(t.Context(), server.Settings{"no_such_setting": "1"})
	if err == nil {
		t.Fatal("the server started")
	}
	if !strings.Contains(err.Error(), "no_such_setting") {
		check(t, err)
	}
	if !empty() {
		t.Error("files were left")
	}
}

func TestServerDiesWithAKilledParent(t *testing.T) {
	const childEnv = "POOLGATE_TEST_SERVER_PARENT"
	if os.Getenv(childEnv) != "" {
		s, err := server.StartPostgres(t.Context(), nil)
		check(t, err)
		fmt.Println(s.Addr)
		_, _ = io.Copy(io.Discard, os.Stdin) // until killed
		return
	}
	testdb.Postgres(t) // ends the test if there is no PostgreSQL
	empty := useTempDir(t)
	parent := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	parent.Env = append(os.Environ(), childEnv+"=1")
	stdin, err := parent.StdinPipe()
	check(t, err)
	defer stdin.Close()
	stdout, err := parent.StdoutPipe()
	check(t, err)
	check(t, parent.Start())
	addr, err := bufio.NewReader(stdout).ReadString('\n')
	check(t, err)
	listening := func() bool {
		c, err := net.Dial("tcp", strings.TrimSpace(addr))
		return err == nil && c.Close() == nil
	}
	if !listening() || empty() {
		t.Fatalf("no server at %q", addr)
	}
	check(t, parent.Process.Kill())
	_ = parent.Wait() // reports the kill
	testdb.Eventually(t, "the files to go", empty)
	if listening() {
		t.Error("the server outlived its parent")
	}
}
