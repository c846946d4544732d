package poolgate

import "github.com/poolgate/poolgate/internal/gate/stack"

// Helper marks the calling function as one that only passes on its callers'
// queries, as testing.T.Helper does for a test. Operations and call sites then
// name those callers. Call it first in the function; the mark holds for every gate.
func Helper() { stack.MarkFunction() }

// HelperPackage is [Helper] for every function of a package and of those beneath
// it, such as generated code that you cannot edit.
func HelperPackage(importPath string) { stack.MarkPackage(importPath) }
