-- A database as schema 1 left it. Never change this file: every release must open it.
CREATE TABLE poolgate_idempotency (
    scope       text COLLATE "C" NOT NULL,
    request_key text COLLATE "C" NOT NULL,
    format      smallint    NOT NULL DEFAULT 1,
    fingerprint bytea,
    result      bytea,
    created_at  timestamptz NOT NULL,
    expires_at  timestamptz NOT NULL,
    touches     bigint      NOT NULL DEFAULT 0,
    PRIMARY KEY (scope, request_key)
);

CREATE INDEX poolgate_idempotency_expiry ON poolgate_idempotency (expires_at);

COMMENT ON TABLE poolgate_idempotency IS 'poolgate schema 1';

INSERT INTO poolgate_idempotency (scope, request_key, format, fingerprint, result, created_at, expires_at) VALUES
    ('shop', '1', 1, decode('684aa878cc76b3b10b4814c73d06f8279f48f76fc9ae7a0ce202576176a3709f', 'hex'), '{"Number":9007199254740993}', '2027-01-01', '2999-01-01'),
    ('shop', '2', 2, decode('684aa878cc76b3b10b4814c73d06f8279f48f76fc9ae7a0ce202576176a3709f', 'hex'), '{"Number":9007199254740993}', '2027-01-01', '2999-01-01');
