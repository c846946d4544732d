package admin

import (
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"io"
	"net/http"
	"strings"
	"sync"
)

var (
	//go:embed page/index.html
	pageHTML string
	//go:embed page/page.css
	pageCSS string
	//go:embed page/dom.js
	domJS string
	//go:embed page/chart.js
	chartJS string
	//go:embed page/view.js
	viewJS string
	//go:embed page/access.js
	accessJS string
	//go:embed page/dialog.js
	dialogJS string
	//go:embed page/app.js
	appJS string
)

// document is the whole page in one reply, and a policy under which a browser
// runs that and nothing else.
type document struct{ html, policy string }

var page = sync.OnceValue(func() document {
	// A browser hashes the text with its line ends made plain.
	plain := strings.NewReplacer("\r\n", "\n").Replace
	style, script := plain(pageCSS), plain(domJS+chartJS+viewJS+accessJS+dialogJS+appJS)
	hash := func(text string) string {
		sum := sha256.Sum256([]byte(text))
		return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
	}
	return document{
		html: strings.NewReplacer("<style></style>", "<style>"+style+"</style>", "</script>", script+"</script>").Replace(pageHTML),
		policy: "default-src 'none'; style-src " + hash(style) + "; script-src " + hash(script) +
			"; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
	}
})

// servePage gives everyone the same text, which holds no data and asks for a
// token, since a browser cannot send one with its first request.
func servePage(c call) {
	c.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	if c.access == Denied {
		c.w.WriteHeader(http.StatusUnauthorized)
	}
	_, _ = io.WriteString(c.w, page().html) // it fails only if the client has left
}
