package doctest

import (
	"go/types"
	"regexp"
	"strings"
)

var dotted = regexp.MustCompile(`(?:^|[^\w./])(\w+(?:\.[A-Z]\w*)+)`)

// checkNames looks up the names in prose that start with a package, such as
// poolgate.Config.MaxConns, or with a type of ours, such as Gate.Update.
func (c *compiler) checkNames(p *page) (faults []string) {
	for _, span := range p.spans {
		for _, match := range dotted.FindAllStringSubmatch(span.text, -1) {
			if !c.mayExist(strings.Split(match[1], ".")) {
				faults = append(faults, p.fault(span.line, "there is no %s", match[1]))
			}
		}
	}
	return faults
}

// mayExist is true also of a name whose start means nothing here.
func (c *compiler) mayExist(name []string) bool {
	if pkg := c.packages[name[0]]; pkg != nil {
		return exists(pkg, name[1:])
	}
	ourType, found := false, false
	for _, pkg := range c.packages {
		ourType = ourType || isPublic(pkg) && exists(pkg, name[:1])
		found = found || exists(pkg, name)
	}
	return found || !ourType
}

func exists(pkg *types.Package, name []string) bool {
	object := pkg.Scope().Lookup(name[0])
	if object == nil || !object.Exported() {
		return false
	}
	for _, member := range name[1:] {
		if object, _, _ = types.LookupFieldOrMethod(object.Type(), true, pkg, member); object == nil {
			return false
		}
	}
	return true
}

// isPublic reports whether pkg is one that poolgate offers its users.
func isPublic(pkg *types.Package) bool {
	return strings.HasPrefix(pkg.Path(), "github.com/poolgate/poolgate") && !strings.Contains(pkg.Path(), "/lab/")
}
