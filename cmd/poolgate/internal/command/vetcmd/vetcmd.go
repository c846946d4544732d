// Package vetcmd is "poolgate vet".
package vetcmd

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/tools/go/packages"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/vet/vetrun"
)

const help = `Vet reads Go code that uses database/sql, sqlx or pgx, and reports:

  leak     rows, statements, transactions, connections or batch results
           that are not ended on every path
  nested   use of a pool inside its own transaction
  wait     a network call or a sleep inside a transaction

It takes packages as "go vet" does; the default is ./... To silence a finding,
put "//poolgate:ignore" and a reason on its line or on the line above.

Exit codes: 0 nothing found, 1 the code could not be analyzed, 2 bad usage,
3 findings.`

// findingsError gives findings an exit code apart from failures. It is the one
// that go/analysis commands use.
type findingsError int

func (n findingsError) Error() string { return inspect.Count(int(n), "finding") }

func (findingsError) ExitCode() int { return 3 }

// Command returns the vet subcommand.
func Command() *cobra.Command {
	var (
		asJSON bool
		tags   []string
		cfg    packages.Config
	)
	cmd := &cobra.Command{
		Use:     "vet [packages]",
		Short:   "Find leaked connections and waits inside transactions in Go code",
		Long:    help,
		Example: "  poolgate vet ./...\n  poolgate vet --tests --json ./internal/store",
		RunE: func(cmd *cobra.Command, patterns []string) error {
			if len(patterns) == 0 {
				patterns = []string{"./..."}
			}
			cfg.Context = cmd.Context()
			if len(tags) > 0 {
				cfg.BuildFlags = []string{"-tags=" + strings.Join(tags, ",")}
			}
			pkgs, err := vetrun.Load(cfg, patterns...)
			if err != nil {
				return err
			}
			findings, err := vetrun.Analyze(pkgs)
			if err != nil {
				return err
			}
			if err := write(cmd.OutOrStdout(), findings, asJSON); err != nil || len(findings) == 0 {
				return err
			}
			return findingsError(len(findings))
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the findings as a JSON array")
	cmd.Flags().BoolVar(&cfg.Tests, "tests", false, "also read test files")
	cmd.Flags().StringSliceVar(&tags, "tags", nil, "build tags, separated by commas")
	return cmd
}

// write prints the findings, with files below the working directory relative to it.
func write(w io.Writer, findings []vetrun.Finding, asJSON bool) error {
	wd, err := os.Getwd()
	if err != nil {
		return err
	}
	for i, f := range findings {
		if rel, err := filepath.Rel(wd, f.File); err == nil && filepath.IsLocal(rel) {
			findings[i].File = rel
		}
	}
	if asJSON {
		return inspect.WriteJSON(w, findings, "  ")
	}
	for _, f := range findings {
		if _, err := fmt.Fprintf(w, "%s:%d:%d: %s (%s)\n", f.File, f.Line, f.Column, f.Message, f.Check); err != nil {
			return err
		}
	}
	return nil
}
