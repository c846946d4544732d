-- A database as schema 1 left it. Never change this file: every release must open it.
CREATE TABLE poolgate_idempotency (
    scope       VARBINARY(255) NOT NULL,
    request_key VARBINARY(255) NOT NULL,
    format      SMALLINT       NOT NULL DEFAULT 1,
    fingerprint VARBINARY(64),
    result      MEDIUMBLOB,
    created_at  DATETIME(6)    NOT NULL,
    expires_at  DATETIME(6)    NOT NULL,
    touches     BIGINT         NOT NULL DEFAULT 0,
    PRIMARY KEY (scope, request_key),
    KEY poolgate_idempotency_expiry (expires_at)
) ENGINE = InnoDB COMMENT = 'poolgate schema 1';

INSERT INTO poolgate_idempotency (scope, request_key, format, fingerprint, result, created_at, expires_at) VALUES
    ('shop', '1', 1, x'684aa878cc76b3b10b4814c73d06f8279f48f76fc9ae7a0ce202576176a3709f', '{"Number":9007199254740993}', '2027-01-01', '2999-01-01'),
    ('shop', '2', 2, x'684aa878cc76b3b10b4814c73d06f8279f48f76fc9ae7a0ce202576176a3709f', '{"Number":9007199254740993}', '2027-01-01', '2999-01-01');
