package wallet

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"runtime/metrics"
	"strconv"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/httpgate"
	"github.com/poolgate/poolgate/idempotent"
)

func (s *Service) routes() (*http.ServeMux, error) {
	guard, err := httpgate.New(s.Gate, httpgate.Config{
		Classify:    func(r *http.Request) httpgate.Work { return httpgate.Work{Tenant: tenantOf(r)} },
		Timeout:     time.Second,
		MaxInFlight: map[poolgate.Class]int{poolgate.Critical: 1000, poolgate.Default: 1000, poolgate.Batch: 100},
	})
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	route := func(pattern string, handler http.HandlerFunc, work httpgate.Work) {
		mux.Handle(pattern, guard.Route(work)(handler))
	}
	route("POST /transfers", s.postTransfer, httpgate.Work{Class: poolgate.Critical, Idempotent: true})
	route("GET /accounts/{id}", s.getAccount, httpgate.Work{Degrades: true})
	route("GET /export", s.getExport, httpgate.Work{Class: poolgate.Batch, Timeout: 30 * time.Second, Degrades: s.cfg.ReplicaDSN != ""})

	mux.Handle("GET /livez", s.Ops)
	mux.Handle("GET /readyz", s.Ops)
	mux.Handle("GET /healthz", s.Ops)
	mux.HandleFunc("GET /stats", func(w http.ResponseWriter, _ *http.Request) {
		samples := []metrics.Sample{{Name: "/sched/goroutines:goroutines"}, {Name: "/memory/classes/total:bytes"}}
		metrics.Read(samples)
		reply(w, http.StatusOK, struct {
			Goroutines, MemoryBytes uint64
			Requests                map[poolgate.Class]httpgate.ClassStats
		}{samples[0].Value.Uint64(), samples[1].Value.Uint64(), guard.Stats()})
	})
	return mux, nil
}

func tenantOf(r *http.Request) string { return r.Header.Get("X-Tenant") }

func (s *Service) postTransfer(w http.ResponseWriter, r *http.Request) {
	var t transfer
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 4096))
	if err == nil {
		err = json.Unmarshal(body, &t)
	}
	if err == nil && (t.Amount < 1 || t.From == t.To) {
		err = errors.New("the amount must be 1 or more, and the accounts must differ")
	}
	if err != nil {
		http.Error(w, `want {"from": 1, "to": 2, "amount": 250}: `+err.Error(), http.StatusBadRequest)
		return
	}
	result, replayed, err := s.transfer(r.Context(), tenantOf(r), r.Header.Get("Idempotency-Key"), t)
	if err != nil {
		s.fail(w, r, err)
		return
	}
	w.Header().Set("Idempotent-Replayed", strconv.FormatBool(replayed))
	if result.Declined {
		reply(w, http.StatusPaymentRequired, result)
		return
	}
	reply(w, http.StatusCreated, result)
}

func (s *Service) getAccount(w http.ResponseWriter, r *http.Request) {
	id, err := strconv.ParseInt(r.PathValue("id"), 10, 64)
	if err != nil {
		http.Error(w, "an account's id is a number", http.StatusBadRequest)
		return
	}
	a, err := s.account(r.Context(), id)
	if err != nil {
		s.fail(w, r, err)
		return
	}
	reply(w, http.StatusOK, a)
}

func (s *Service) getExport(w http.ResponseWriter, r *http.Request) {
	all, err := s.export(r.Context())
	if err != nil {
		s.fail(w, r, err)
		return
	}
	reply(w, http.StatusOK, all)
}

func (s *Service) fail(w http.ResponseWriter, r *http.Request, err error) {
	switch {
	case errors.Is(err, errNoAccount):
		http.Error(w, err.Error(), http.StatusNotFound)
	case errors.Is(err, idempotent.ErrInvalidKey):
		http.Error(w, "check the Idempotency-Key and X-Tenant headers: "+err.Error(), http.StatusBadRequest)
	case errors.Is(err, idempotent.ErrKeyReused):
		http.Error(w, err.Error(), http.StatusUnprocessableEntity)
	default:
		// Overload is counted by the gate. A line for each would add to it.
		if !errors.Is(err, poolgate.ErrOverloaded) && r.Context().Err() == nil {
			s.cfg.Logger.Error("request failed", "route", r.Pattern, "error", err)
		}
		httpgate.Error(w, r, err)
	}
}

func reply[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // it fails only if the client has left
}
