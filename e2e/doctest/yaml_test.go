package doctest

import (
	"regexp"
	"strings"

	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/plan"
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

func checkPlan(name string, file []byte) error {
	p, errorf, err := plan.Parse(name, file)
	if err != nil {
		return err
	}
	return p.Validate(errorf)
}
