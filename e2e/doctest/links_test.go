package doctest

import (
	"io/fs"
	"net/url"
	"path"
)

// checkLinks follows each relative link and its anchor. It fetches nothing.
func checkLinks(p *page) (faults []string) {
	for _, link := range p.links {
		u, err := url.Parse(link.text)
		if err != nil {
			faults = append(faults, p.fault(link.line, "%v", err))
			continue
		}
		if u.IsAbs() {
			continue
		}
		target := p
		if u.Path != "" {
			name := path.Join(path.Dir(p.path), u.Path)
			if _, err := fs.Stat(repository, name); err != nil {
				faults = append(faults, p.fault(link.line, "link to %s: no such file", link.text))
				continue
			}
			if u.Fragment == "" {
				continue
			}
			if target, err = readPage(name); err != nil {
				faults = append(faults, p.fault(link.line, "link to %s: %v", link.text, err))
				continue
			}
		}
		if !target.anchors[u.Fragment] {
			faults = append(faults, p.fault(link.line, "link to %s: no such heading", link.text))
		}
	}
	return faults
}
