package vet_test

import (
	"golang.org/x/tools/go/analysis/singlechecker"

	"github.com/poolgate/poolgate/vet"
)

// This is the whole main function of a tool for "go vet -vettool".
func Example() {
	singlechecker.Main(vet.Analyzer)
}
