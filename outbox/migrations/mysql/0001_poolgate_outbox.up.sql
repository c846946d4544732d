-- +goose Up
-- A writer locks its key's slot until it commits, so seq follows commit order.
CREATE TABLE IF NOT EXISTS poolgate_outbox_slots (
    slot    INT    NOT NULL PRIMARY KEY,
    touches BIGINT NOT NULL DEFAULT 0
) ENGINE = InnoDB;

-- Text is binary, so that case and trailing spaces count. Times are UTC.
CREATE TABLE IF NOT EXISTS poolgate_outbox (
    seq        BIGINT         NOT NULL AUTO_INCREMENT PRIMARY KEY,
    -- Format 1: headers is NULL or a JSON object of strings, and payload is opaque.
    format     SMALLINT       NOT NULL DEFAULT 1,
    id         VARBINARY(255) NOT NULL,
    topic      VARBINARY(255) NOT NULL,
    -- NULL for a message with no order.
    msg_key    VARBINARY(255),
    headers    MEDIUMBLOB,
    payload    MEDIUMBLOB     NOT NULL,
    created_at DATETIME(6)    NOT NULL,
    -- When a relay next looks at the message. NULL for a dead letter.
    due_at     DATETIME(6),
    attempts   INT            NOT NULL DEFAULT 0,
    claim      BIGINT,
    last_error BLOB,
    KEY poolgate_outbox_due (due_at, seq),
    KEY poolgate_outbox_key (msg_key, seq)
) ENGINE = InnoDB COMMENT = 'poolgate schema 1';
