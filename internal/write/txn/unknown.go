package txn

import (
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// unknown returns the error of a call that may have had an effect, because of cause.
func (p *policy) unknown(cause error) error {
	p.unknowns.Add(1)
	return fmt.Errorf("%w: %w", ErrOutcomeUnknown, neutral(cause))
}

// deniesEffect reports whether err would tell a caller that nothing happened.
func deniesEffect(err error) bool {
	return errors.Is(err, poolgate.ErrOverloaded) || errors.Is(err, ErrRolledBack) || errors.Is(err, driver.ErrBadConn)
}

// neutral keeps only the text of an error that denies an effect, so that it no
// longer matches with errors.Is.
func neutral(err error) error {
	if deniesEffect(err) {
		return errors.New(err.Error())
	}
	return err
}

// history is what the earlier attempts of one call may have left behind.
type history struct {
	// left is the error of such an attempt.
	left error
	// cutOff says that it ended with a statement under way, whose outcome not
	// even the function knew.
	cutOff bool
}

func (h *history) add(v verdict) {
	if v.mayHaveWritten && !h.cutOff {
		h.left, h.cutOff = v.err, v.cutOff()
	}
}

// doubt returns why the error of the last attempt would mislead, or nil.
func (h *history) doubt(last error) error {
	if last == nil || h.left == nil || !h.cutOff && !deniesEffect(last) {
		return nil
	}
	return fmt.Errorf("%w (on a later attempt: %w)", neutral(h.left), neutral(last))
}

func (v verdict) cutOff() bool {
	return v.failure == dialect.FailureLost || v.failure == dialect.FailureTimeout
}
