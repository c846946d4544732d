package main

import (
	"context"
	"io"
	"os"
	"os/exec"
	"runtime"

	"github.com/spf13/cobra"
)

// starve starts a busy process for each core. They end with ctx, or with this process.
func starve(ctx context.Context) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	for range runtime.NumCPU() {
		cmd := exec.CommandContext(ctx, self, "spin")
		if _, err := cmd.StdinPipe(); err != nil {
			return err
		}
		if err := cmd.Start(); err != nil {
			return err
		}
		go func() { _ = cmd.Wait() }() // it is killed, so its status says nothing
	}
	return nil
}

// spinCommand keeps a core busy until its input closes.
func spinCommand() *cobra.Command {
	return &cobra.Command{Use: "spin", Hidden: true, RunE: func(cmd *cobra.Command, _ []string) error {
		go func() {
			for cmd.Context().Err() == nil {
				continue
			}
		}()
		_, err := io.Copy(io.Discard, cmd.InOrStdin())
		return err
	}}
}
