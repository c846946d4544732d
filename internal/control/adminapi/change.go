package adminapi

import "github.com/poolgate/poolgate/config"

// MaxRequestSize is the largest body of a request, in bytes. It has room for
// the largest config file with every byte escaped.
const MaxRequestSize = 2 << 20

// OverrideRequest is the body of POST overrides. The fields are those of
// config.Override.
type OverrideRequest struct {
	// ID should come from config.NewID when several instances get the override.
	ID     string      `json:"id,omitempty"`
	Kind   config.Kind `json:"kind"`
	Target string      `json:"target,omitempty"`
	Conns  int         `json:"conns,omitempty"`
	Limit  Seconds     `json:"limit_seconds,omitempty"`
	For    Seconds     `json:"for_seconds"`
	// Publish sends it to the whole fleet through its store.
	Publish bool `json:"publish,omitempty"`
	config.Author
}

// ClearRequest is the body of POST overrides/clear.
type ClearRequest struct {
	ID string `json:"id"`
	config.Author
}

// CancelRequest is the body of POST operations/cancel, which stops what an
// operation is running now and rolls back its open transactions.
type CancelRequest struct {
	// Operation is named as in the status.
	Operation string `json:"operation"`
	config.Author
}

// PhaseRequest is the body of POST phase.
type PhaseRequest struct {
	Phase string `json:"phase"`
	// For is zero to take the phase's own length.
	For Seconds `json:"for_seconds,omitempty"`
	config.Author
}

// ConfigRequest is the body of POST config.
type ConfigRequest struct {
	Text string `json:"text"`
	// Trial, unless it is zero, has the text roll back by itself after that long.
	Trial Seconds `json:"trial_seconds,omitempty"`
	config.Author
}

// RollbackRequest is the body of POST config/rollback.
type RollbackRequest struct {
	// Version is empty for the one before the present.
	Version string `json:"version,omitempty"`
	config.Author
}

// Change is the reply to every POST that succeeds. POST config/end-trial and
// POST config/reload take a config.Author.
type Change struct {
	Instance string `json:"instance"`
	Pool     string `json:"pool"`
	// ID is the override's, or else that of the version in force or on trial.
	ID string `json:"id"`
	// Cancelled answers POST operations/cancel, which gives no ID. It is how many leases were stopped.
	Cancelled int `json:"cancelled,omitempty"`
	// Warning is a reason to doubt that the change does what was meant.
	Warning string `json:"warning,omitempty"`
}

// Error is the body of every other reply.
type Error struct {
	// Status is the HTTP status.
	Status  int    `json:"-"`
	Message string `json:"error"`
}

func (e *Error) Error() string { return e.Message }
