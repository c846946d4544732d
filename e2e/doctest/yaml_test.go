package doctest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"regexp"
	"strings"

	"github.com/poolgate/poolgate/cmd/poolgate/cli"
	"github.com/poolgate/poolgate/config"
)

var planKey = regexp.MustCompile(`(?m)^(database|services):`)

// checkYAML loads each YAML block as a plan if it has a plan's required keys,
// and otherwise as a config file.
func checkYAML(p *page) (faults []string) {
	for _, b := range p.blocks {
		if b.language != "yaml" {
			continue
		}
		// With these blank lines, the parser counts lines as the page does.
		file := []byte(strings.Repeat("\n", b.line-1) + b.text)
		var err error
		if planKey.Match(file) {
			err = checkPlan(p.path, file)
		} else {
			_, err = config.Check(p.path, file)
		}
		if err != nil {
			faults = append(faults, err.Error())
		}
	}
	return faults
}

// checkPlan accepts a plan that does not fit, which has exit code 1.
func checkPlan(name string, file []byte) error {
	var stderr strings.Builder
	if cli.Run(context.Background(), []string{"plan", "-"}, bytes.NewReader(file), io.Discard, &stderr) > 1 {
		return errors.New(strings.Replace(stderr.String(), "poolgate plan: standard input", name, 1))
	}
	return nil
}
