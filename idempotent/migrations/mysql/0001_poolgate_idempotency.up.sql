-- +goose Up
-- Keys are binary, so that case and trailing spaces count. Times are UTC.
CREATE TABLE IF NOT EXISTS poolgate_idempotency (
    scope       VARBINARY(255) NOT NULL,
    request_key VARBINARY(255) NOT NULL,
    -- Format 1: fingerprint is the SHA-256 of the payload, and result is JSON.
    format      SMALLINT       NOT NULL DEFAULT 1,
    fingerprint VARBINARY(64),
    result      MEDIUMBLOB,
    created_at  DATETIME(6)    NOT NULL,
    expires_at  DATETIME(6)    NOT NULL,
    touches     BIGINT         NOT NULL DEFAULT 0,
    PRIMARY KEY (scope, request_key),
    KEY poolgate_idempotency_expiry (expires_at)
) ENGINE = InnoDB COMMENT = 'poolgate schema 1';
