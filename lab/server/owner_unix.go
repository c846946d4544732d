//go:build unix

package server

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"syscall"
)

// janitorScript reads the id of the current process group, a line for each
// change, until its input closes. That happens however this process ends, even
// by SIGKILL. It then ends the group and removes the directory.
const janitorScript = `
trap '' HUP INT TERM
while read -r line; do pid=$line; done
if [ -n "$pid" ]; then
	kill -"$2" -"$pid"
	n=0
	while kill -0 "$pid" && [ $n -lt 50 ]; do sleep 0.1; n=$((n + 1)); done
	[ $n -lt 50 ] || kill -9 -"$pid"
fi
rm -rf -- "$1"
`

// owner runs a server's programs under the right account and sees to it that
// they do not outlive this process.
type owner struct {
	account *syscall.Credential // nil means this process's own
	janitor *exec.Cmd
	pipe    io.WriteCloser
}

func newOwner(dir, account string, crash syscall.Signal) (*owner, error) {
	o := &owner{}
	var err error
	if os.Geteuid() == 0 { // the servers refuse to run as root
		if o.account, err = credential(account); err != nil {
			return nil, err
		}
	}
	if err := o.give(dir); err != nil {
		return nil, err
	}
	o.janitor = exec.Command("/bin/sh", "-c", janitorScript, "poolgate-janitor", dir, strconv.Itoa(int(crash)))
	o.janitor.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if o.pipe, err = o.janitor.StdinPipe(); err != nil {
		return nil, err
	}
	if err := o.janitor.Start(); err != nil {
		return nil, err
	}
	return o, nil
}

func credential(account string) (*syscall.Credential, error) {
	u, err := user.Lookup(account)
	if err != nil {
		if u, err = user.Lookup("nobody"); err != nil {
			return nil, fmt.Errorf("no account other than root to run under: %w", err)
		}
	}
	// The ids are signed because nobody is -2 on macOS.
	uid, uidErr := strconv.ParseInt(u.Uid, 10, 64)
	gid, gidErr := strconv.ParseInt(u.Gid, 10, 64)
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, errors.Join(uidErr, gidErr)
}

// give hands a file to the server's account.
func (o *owner) give(path string) error {
	if o.account == nil {
		return nil
	}
	return os.Lchown(path, int(o.account.Uid), int(o.account.Gid))
}

// start runs cmd in a process group of its own, which also keeps Ctrl-C from
// ending the server before its clients have cleaned up.
func (o *owner) start(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Credential: o.account}
	if err := cmd.Start(); err != nil {
		return err
	}
	_, _ = fmt.Fprintln(o.pipe, cmd.Process.Pid) // without a janitor, Close still cleans up
	return nil
}

// forget says that the last process has ended: its id may now be another's.
func (o *owner) forget() { _, _ = fmt.Fprintln(o.pipe) }

func (o *owner) signal(p *os.Process, sig syscall.Signal) {
	_ = p.Signal(sig) // fails only if it has already ended
}

func (o *owner) close() error { return errors.Join(o.pipe.Close(), o.janitor.Wait()) }

// kill ends a set-up program and its children.
func kill(p *os.Process) { _ = syscall.Kill(-p.Pid, syscall.SIGKILL) }

func exited(p *os.Process) bool {
	pid, err := syscall.Wait4(p.Pid, nil, syscall.WNOHANG, nil)
	return pid == p.Pid || errors.Is(err, syscall.ECHILD)
}
