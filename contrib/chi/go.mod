module github.com/poolgate/poolgate/contrib/chi

go 1.26.0

require (
	github.com/go-chi/chi/v5 v5.5.0
	github.com/poolgate/poolgate v0.0.0-20270105193522-321fa588d21e
)
