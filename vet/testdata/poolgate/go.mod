module github.com/poolgate/poolgate

go 1.26.0
