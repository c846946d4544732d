module github.com/poolgate/poolgate/contrib/echo

go 1.26.0

require (
	github.com/labstack/echo/v5 v5.5.0
	github.com/poolgate/poolgate v0.0.0-20270105193522-321fa588d21e
)
