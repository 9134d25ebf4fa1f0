"""Accounts, their sessions and tokens, and the audit trail."""

from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.execute("""
        -- A removed account keeps its row, so that its jobs stay limited.
        CREATE TABLE dds.accounts (
            email text PRIMARY KEY,
            role text NOT NULL DEFAULT 'user' CHECK (role IN ('user', 'admin', 'system-admin')),
            clearance text NOT NULL CHECK (
                clearance IN ('public', 'internal', 'confidential', 'strictly_confidential')),
            may_download boolean NOT NULL DEFAULT true,
            password_hash text,
            sso_identity text UNIQUE,
            created_at timestamptz NOT NULL DEFAULT now(),
            last_login_at timestamptz,
            removed_at timestamptz
        );

        CREATE TABLE dds.sessions (
            digest bytea PRIMARY KEY,
            email text NOT NULL REFERENCES dds.accounts,
            expires_at timestamptz NOT NULL
        );

        CREATE TABLE dds.tokens (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            digest bytea NOT NULL UNIQUE,
            email text NOT NULL REFERENCES dds.accounts,
            label text NOT NULL,
            created_at timestamptz NOT NULL,
            expires_at timestamptz,
            last_used_at timestamptz
        );

        CREATE TABLE dds.login_attempts (
            email text NOT NULL,
            address text NOT NULL,
            at timestamptz NOT NULL
        );

        CREATE TABLE dds.audit (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            at timestamptz NOT NULL,
            actor text NOT NULL,
            address text NOT NULL,
            action text NOT NULL,
            subject text NOT NULL,
            detail text NOT NULL
        );
    """)
