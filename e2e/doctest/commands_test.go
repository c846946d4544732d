package doctest

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/syntax"

	"github.com/poolgate/poolgate/cmd/poolgate/cli"
)

// checkCommands parses each call of poolgate with the command's own flags, and
// runs none. A call in prose may leave out its arguments and its flags' values.
func checkCommands(p *page) (faults []string) {
	for _, b := range p.blocks {
		switch b.language {
		case "sh":
			faults = append(faults, checkScript(p, b.excerpt)...)
		case "console":
			faults = append(faults, checkScript(p, excerpt{b.line, typed(b.text)})...)
		}
	}
	for _, span := range p.spans {
		words := strings.Fields(span.text)
		switch {
		case len(words) < 2, strings.HasPrefix(span.text, tableComment):
			continue
		case words[0] == "poolgate":
			words = words[1:]
		case words[0] != "ctl":
			continue
		}
		if err := checkCall(words, false); err != nil {
			faults = append(faults, p.fault(span.line, "%s: %v", span.text, err))
		}
	}
	return faults
}

// tableComment starts like a command, and is none.
const tableComment = "poolgate schema "

// typed blanks the lines of a transcript that are output.
func typed(transcript string) string {
	var b strings.Builder
	continued := false
	for line := range strings.Lines(transcript) {
		command, prompted := strings.CutPrefix(line, "$ ")
		if !prompted && !continued {
			command = "\n"
		}
		b.WriteString(command)
		continued = strings.HasSuffix(command, "\\\n")
	}
	return b.String()
}

func checkScript(p *page, script excerpt) (faults []string) {
	file, err := syntax.NewParser().Parse(strings.NewReader(strings.Repeat("\n", script.line-1)+script.text), p.path)
	if err != nil {
		return []string{err.Error()}
	}
	syntax.Walk(file, func(n syntax.Node) bool {
		if call, ok := n.(*syntax.CallExpr); ok {
			if args, ours := poolgateArgs(call); ours {
				if err := checkCall(args, true); err != nil {
					faults = append(faults, p.fault(int(call.Pos().Line()), "%v", err))
				}
			}
		}
		return true
	})
	return faults
}

// poolgateArgs returns the arguments of a call, if the program is poolgate.
func poolgateArgs(call *syntax.CallExpr) (args []string, ours bool) {
	// Any value will do for a variable.
	shell := &expand.Config{Env: expand.FuncEnviron(func(name string) string { return name })}
	for _, word := range call.Args {
		arg, _ := expand.Literal(shell, word) // a command substitution is left empty
		args = append(args, arg)
	}
	for _, program := range [][]string{{"poolgate"}, {"sudo", "poolgate"}, {"go", "run", "./cmd/poolgate"}} {
		if len(args) >= len(program) && slices.Equal(args[:len(program)], program) {
			return args[len(program):], true
		}
	}
	return nil, false
}

func checkCall(args []string, whole bool) error {
	root := cli.Command()
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	cmd, args, err := root.Find(args)
	if err != nil {
		return err
	}
	cmd.InitDefaultHelpFlag()
	cmd.InitDefaultVersionFlag()
	if whole {
		err = cmd.ParseFlags(args)
	} else {
		cmd.InheritedFlags() // merges them into cmd.Flags
		err = cmd.Flags().ParseAll(args, func(*pflag.Flag, string) error { return nil })
		if _, noValue := errors.AsType[*pflag.ValueRequiredError](err); noValue {
			err = nil
		}
	}
	switch args = cmd.Flags().Args(); {
	case err != nil:
		return err
	case cmd.HasSubCommands() && len(args) > 0:
		return fmt.Errorf("unknown command %q for %q", args[0], cmd.CommandPath())
	case !whole, cmd.Flags().Changed("help"):
		return nil
	}
	return errors.Join(cmd.ValidateArgs(args), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
}
