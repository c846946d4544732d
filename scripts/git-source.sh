# shellcheck shell=bash
# For scripts/pin and scripts/check-install to source.

module=github.com/poolgate/poolgate
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT

# The modules pin earlier commits.
[ "$(git rev-parse --is-shallow-repository)" = false ] || git fetch -q --unshallow

clone=$work/poolgate
git init -q -b main "$clone"
git -C "$clone" pull -q "$PWD" HEAD

# This module cache shares all but poolgate with the user's, so that nothing is
# downloaded twice and no copy of these commits is left there.
go list -deps -test work >/dev/null
shared=$(go env GOMODCACHE)
export GOMODCACHE=$work/mod GODEBUG=goindex=0
for dir in "" /github.com /cache /cache/download /cache/download/github.com; do
	rm -f "$GOMODCACHE$dir"
	mkdir "$GOMODCACHE$dir"
	ln -s "$shared$dir"/* "$GOMODCACHE$dir"
done
rm -f "$GOMODCACHE"/{github.com/poolgate,cache/download/github.com/poolgate,cache/vcs}

# Git gets the modules from the clone, and can reach nothing but files.
export GOPRIVATE=$module GONOPROXY=$module GONOSUMDB=$module GIT_ALLOW_PROTOCOL=file GIT_CONFIG_COUNT=1
export GIT_CONFIG_KEY_0=url.file://$clone.insteadOf GIT_CONFIG_VALUE_0=https://$module
