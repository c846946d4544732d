package httpgate_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/httpgate"
)

func Example() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 1, MaxWait: time.Millisecond}) // in a service, pool.Gate()
	if err != nil {
		log.Fatal(err)
	}
	defer gate.Close()

	guard, err := httpgate.New(gate, httpgate.Config{
		Timeout:     2 * time.Second,
		MaxInFlight: map[poolgate.Class]int{poolgate.Batch: 16},
		Classify: func(r *http.Request) httpgate.Work {
			if r.Pattern == "POST /checkout" {
				return httpgate.Work{Class: poolgate.Critical}
			}
			return httpgate.Work{}
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /checkout", func(w http.ResponseWriter, r *http.Request) {
		lease, err := gate.Acquire(r.Context()) // in a service, any query
		if err != nil {
			httpgate.MarkRepeatable(r.Context()) // this was its first step
			http.Error(w, "something went wrong", http.StatusInternalServerError)
			return
		}
		lease.Release()
	})

	request := httptest.NewRequest(http.MethodPost, "/checkout", nil)
	other, err := gate.Acquire(request.Context()) // the pool is now full
	if err != nil {
		log.Fatal(err)
	}
	defer other.Release()
	w := httptest.NewRecorder()
	guard.Wrap(mux).ServeHTTP(w, request)
	fmt.Println(w.Code, w.Header().Get("Poolgate-Refusal"), w.Header().Get("Retry-After"))
	// Output: 503 max_wait 1
}
