-- A database as schema 1 left it. Never change this file: every release must open it.
CREATE TABLE poolgate_outbox_slots (
    slot    INT    NOT NULL PRIMARY KEY,
    touches BIGINT NOT NULL DEFAULT 0
) ENGINE = InnoDB;

CREATE TABLE poolgate_outbox (
    seq        BIGINT         NOT NULL AUTO_INCREMENT PRIMARY KEY,
    format     SMALLINT       NOT NULL DEFAULT 1,
    id         VARBINARY(255) NOT NULL,
    topic      VARBINARY(255) NOT NULL,
    msg_key    VARBINARY(255),
    headers    MEDIUMBLOB,
    payload    MEDIUMBLOB     NOT NULL,
    created_at DATETIME(6)    NOT NULL,
    due_at     DATETIME(6),
    attempts   INT            NOT NULL DEFAULT 0,
    claim      BIGINT,
    last_error BLOB,
    KEY poolgate_outbox_due (due_at, seq),
    KEY poolgate_outbox_key (msg_key, seq)
) ENGINE = InnoDB COMMENT = 'poolgate schema 1';

INSERT INTO poolgate_outbox (format, id, topic, msg_key, headers, payload, created_at, due_at) VALUES
    (1, 'a1', 'paid', 'a', '{"trace":"7"}', 'body', '2020-01-01', '2020-01-01'),
    (2, 'a2', 'paid', 'a', NULL, 'from a later release', '2020-01-01', '2020-01-01'),
    (1, 'a3', 'paid', 'a', NULL, 'behind it', '2020-01-01', '2020-01-01'),
    (1, 'b1', 'paid', 'b', 'no JSON', '', '2020-01-01', '2020-01-01');
