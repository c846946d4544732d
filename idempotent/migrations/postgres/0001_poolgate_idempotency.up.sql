-- +goose Up
CREATE TABLE IF NOT EXISTS poolgate_idempotency (
    scope       text COLLATE "C" NOT NULL,
    request_key text COLLATE "C" NOT NULL,
    -- Format 1: fingerprint is the SHA-256 of the payload, and result is JSON.
    format      smallint    NOT NULL DEFAULT 1,
    fingerprint bytea,
    result      bytea,
    created_at  timestamptz NOT NULL,
    expires_at  timestamptz NOT NULL,
    touches     bigint      NOT NULL DEFAULT 0,
    PRIMARY KEY (scope, request_key)
);

CREATE INDEX IF NOT EXISTS poolgate_idempotency_expiry ON poolgate_idempotency (expires_at);

COMMENT ON TABLE poolgate_idempotency IS 'poolgate schema 1';
