package server

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

// owner keeps a server's programs in a job object, which Windows ends when
// this process does.
type owner struct{ job windows.Handle }

func newOwner(_, _ string, _ syscall.Signal) (*owner, error) {
	job, err := windows.CreateJobObject(nil, nil)
	if err != nil {
		return nil, err
	}
	var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
	limits.BasicLimitInformation.LimitFlags = windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
	if _, err := windows.SetInformationJobObject(job, windows.JobObjectExtendedLimitInformation,
		uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits))); err != nil {
		return nil, errors.Join(err, windows.CloseHandle(job))
	}
	return &owner{job: job}, nil
}

func (o *owner) give(string) error { return nil }

func (o *owner) start(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{CreationFlags: windows.CREATE_NEW_PROCESS_GROUP}
	if err := cmd.Start(); err != nil {
		return err
	}
	var assignErr error
	err := cmd.Process.WithHandle(func(h uintptr) {
		assignErr = windows.AssignProcessToJobObject(o.job, windows.Handle(h))
	})
	if err = errors.Join(err, assignErr); err != nil {
		kill(cmd.Process)
	}
	return err
}

func (o *owner) forget() {}

// signal ends the whole job: Windows has no signals, so every stop is a crash.
func (o *owner) signal(*os.Process, syscall.Signal) { _ = windows.TerminateJobObject(o.job, 1) }

func (o *owner) close() error { return windows.CloseHandle(o.job) }

func kill(p *os.Process) { _ = p.Kill() }

func exited(p *os.Process) bool {
	running := false
	_ = p.WithHandle(func(h uintptr) { // with no handle, the process is gone
		event, _ := windows.WaitForSingleObject(windows.Handle(h), 0)
		running = event == uint32(windows.WAIT_TIMEOUT)
	})
	return !running
}
