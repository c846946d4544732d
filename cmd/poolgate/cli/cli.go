// Package cli is the poolgate command. Each subcommand is a package under
// internal/command that takes its context and streams from cobra and returns its error
// unprinted.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
)

// Exit codes, unless a subcommand's error has an ExitCode method.
const (
	exitFailure     = 1
	exitUsage       = 2
	exitInterrupted = 130
)

type exitCoder interface {
	error
	ExitCode() int
}

// Run runs the command with the arguments after its name, and returns the exit
// code. An error with an empty message sets the code and prints nothing.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := Command()
	// Cobra reads os.Args if it is given nil.
	root.SetArgs(append([]string{}, args...))
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)
	// Cobra calls this once flags and arguments have passed its checks.
	understood := false
	root.PersistentPreRun = func(*cobra.Command, []string) { understood = true }

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if message := strings.TrimSpace(err.Error()); message != "" {
		fmt.Fprintf(stderr, "%s: %s\n", cmd.CommandPath(), strings.TrimPrefix(withoutSecrets(message, args), "poolgate: "))
	}
	if coder, ok := errors.AsType[exitCoder](err); ok && coder.ExitCode() > 0 {
		return coder.ExitCode()
	}
	switch {
	case !understood:
		fmt.Fprintf(stderr, "See '%s --help'.\n", cmd.CommandPath())
		return exitUsage
	case ctx.Err() != nil:
		return exitInterrupted
	}
	return exitFailure
}

var secret = regexp.MustCompile(`(?is):.*@|password\s*=`)

// withoutSecrets hides arguments that may hold a password. Cobra quotes a
// misplaced argument back, and it is often a connection string.
func withoutSecrets(message string, args []string) string {
	for _, arg := range args {
		if strings.HasPrefix(arg, "-") {
			_, arg, _ = strings.Cut(arg, "=")
		}
		if secret.MatchString(arg) {
			message = strings.NewReplacer(strconv.Quote(arg), `"[hidden]"`, arg, "[hidden]").Replace(message)
		}
	}
	return message
}
