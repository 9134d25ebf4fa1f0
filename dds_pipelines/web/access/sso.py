"""Single sign-on by OpenID Connect: the code flow with PKCE, and groups mapped to rights."""

import secrets
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote_plus

import httpx
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet

from dds_pipelines.config.platform import SingleSignOn
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import Unreachable, describe
from dds_pipelines.storage.connections import Connection, fetch_value, lock
from dds_pipelines.web.access.accounts import Accounts, mail_address
from dds_pipelines.web.access.model import Account, Refused, Rights, Role

_ALGORITHMS = [f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_TIMEOUT_SECONDS = 10
_CLOCK_SKEW_SECONDS = 120


def _random() -> str:
    return secrets.token_urlsafe(48)


@dataclass(frozen=True)
class Handshake:
    """What the browser keeps while it is at the provider."""

    destination: str
    state: str = field(default_factory=_random)
    nonce: str = field(default_factory=_random)
    verifier: str = field(default_factory=_random)


class Provider:
    """The client for an OpenID Connect provider."""

    def __init__(
        self, project_folder: ProjectFolder, settings: SingleSignOn, callback: str
    ) -> None:
        self.settings, self.callback = settings, callback
        ca_file = settings.ca_file and project_folder.path(settings.ca_file)
        self._tls = ssl.create_default_context(cafile=ca_file)

    def login_url(self, handshake: Handshake) -> str:
        url: str = prepare_grant_uri(
            self._endpoint("authorization_endpoint"),
            self.settings.client_id,
            "code",
            redirect_uri=self.callback,
            scope=list(self.settings.scopes),
            state=handshake.state,
            nonce=handshake.nonce,
            code_challenge=create_s256_code_challenge(handshake.verifier),
            code_challenge_method="S256",
        )
        return url

    def claims(self, code: str, handshake: Handshake) -> dict[str, Any]:
        """Exchange the code that the browser brought back for the user's verified claims."""
        tokens = self._redeem(code, handshake)
        claims = self._verified(tokens, handshake)
        # Some providers keep these out of the ID token.
        wanted = {self.settings.email_claim, self.settings.groups_claim}
        if not wanted <= claims.keys() and "userinfo_endpoint" in self._metadata:
            bearer = {"Authorization": f"Bearer {tokens.get('access_token')}"}
            more = self._ask("GET", self._endpoint("userinfo_endpoint"), headers=bearer)
            if more.get("sub") == claims["sub"]:
                return more | claims
        return claims

    def _redeem(self, code: str, handshake: Handshake) -> dict[str, Any]:
        form = {"grant_type": "authorization_code", "code": code, "redirect_uri": self.callback}
        form["code_verifier"] = handshake.verifier
        client, secret = self.settings.client_id, self.settings.client_secret
        methods = self._metadata.get("token_endpoint_auth_methods_supported")
        if secret and (not methods or "client_secret_basic" in methods):
            login = (quote_plus(client), quote_plus(secret.get_secret_value()))
            return self._ask("POST", self._endpoint("token_endpoint"), data=form, auth=login)
        form["client_id"] = client
        if secret:
            form["client_secret"] = secret.get_secret_value()
        return self._ask("POST", self._endpoint("token_endpoint"), data=form)

    def _verified(self, tokens: Mapping[str, Any], handshake: Handshake) -> dict[str, Any]:
        keys: Any = self._ask("GET", self._endpoint("jwks_uri"))
        client = self.settings.client_id
        expected = {
            "iss": {"essential": True, "value": self._endpoint("issuer")},
            "aud": {"essential": True, "value": client},
        }
        sent = {"nonce": handshake.nonce, "client_id": client}
        try:
            token = jwt.decode(tokens["id_token"], KeySet.import_key_set(keys), _ALGORITHMS)
            CodeIDToken(token.claims, token.header, expected, sent).validate(
                leeway=_CLOCK_SKEW_SECONDS
            )
        except (JoseError, KeyError, ValueError) as error:
            raise Refused(f"The provider's ID token is not valid: {describe(error)}") from None
        return dict(token.claims)

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        issuer = self.settings.issuer.rstrip("/")
        metadata = self._ask("GET", f"{issuer}/.well-known/openid-configuration")
        if str(metadata.get("issuer")).rstrip("/") != issuer:
            raise Unreachable(f"The provider calls itself {metadata.get('issuer')}, not {issuer}.")
        return metadata

    def _endpoint(self, name: str) -> str:
        if name not in self._metadata:
            raise Unreachable(f"The provider's discovery document has no {name}.")
        return str(self._metadata[name])

    def _ask(self, method: str, url: str, **options: Any) -> dict[str, Any]:
        try:
            answer = httpx.request(
                method, url, verify=self._tls, timeout=_TIMEOUT_SECONDS, **options
            )
            if not answer.is_success:
                raise Unreachable(f"The provider answered {answer.status_code} at {url}.")
            return dict(answer.json())
        except (httpx.HTTPError, ValueError, TypeError) as error:
            raise Unreachable(f"Cannot ask the provider at {url}: {describe(error)}") from None


def rights_of_groups(settings: SingleSignOn, claimed: object) -> Rights | None:
    """Return the highest rights that any of the groups grants."""
    names = claimed if isinstance(claimed, list) else [claimed]
    granted = [
        Rights.of(Role(group.role), group.clearance, group.download)
        for name, group in settings.groups.items()
        if name in names
    ]
    if not granted:
        return None
    return Rights(
        max((rights.role for rights in granted), key=lambda role: role.rank),
        max(rights.clearance for rights in granted),
        any(rights.may_download for rights in granted),
    )


def _require_groups(settings: SingleSignOn, claims: Mapping[str, Any]) -> None:
    """Refuse a token that says that the user has groups, but leaves them out.

    Entra ID does so for a member of over 200. That must not be taken for a loss of all groups.
    """
    elsewhere = claims.get("_claim_names") or ()
    is_left_out = "groups" in elsewhere or settings.groups_claim in elsewhere
    if settings.groups_claim not in claims and (is_left_out or claims.get("hasgroups")):
        raise Refused(
            "You are in too many groups for the provider to list them, so your rights cannot be "
            "determined. Nothing was changed. Ask an admin to have the provider send only the "
            "groups that are assigned to this application."
        )


def admit(connection: Connection, settings: SingleSignOn, claims: Mapping[str, Any]) -> Account:
    """The account for these claims, with the rights that its groups grant today."""
    _require_groups(settings, claims)
    accounts, identity = Accounts(connection), f"{claims['iss']} {claims['sub']}"
    rights = rights_of_groups(settings, claims.get(settings.groups_claim))
    query = "SELECT email FROM dds.accounts WHERE sso_identity = %s"
    if rights is None:
        if email := fetch_value(connection, query, [identity]):
            accounts.revoke_credentials(email)
            accounts.set_rights(email, Rights.none())
        raise Refused("You are in no group that has access here. Ask an admin.")
    with connection.transaction():
        lock(connection, "accounts")
        email = fetch_value(connection, query, [identity])
        email = email or _link(accounts, identity, settings, claims, rights)
        if accounts.find(email) is None:
            raise Refused(f"The account {email} was removed. An admin can add it again.")
        accounts.set_rights(email, rights)
    return accounts.get(email)


def _link(
    accounts: Accounts,
    identity: str,
    settings: SingleSignOn,
    claims: Mapping[str, Any],
    rights: Rights,
) -> str:
    """Link a provider's identity to the account with its mail address.

    An address makes its holder the author of jobs, so it is not given away lightly.
    """
    if not claims.get(settings.email_claim):
        raise Refused(f'The provider sent no claim "{settings.email_claim}".')
    email = mail_address(str(claims[settings.email_claim]))
    verified = str(claims.get("email_verified")).lower()
    if verified == "false":
        raise Refused(f"The provider has not verified the address {email}.")
    query = """SELECT sso_identity, password_hash IS NOT NULL, removed_at
               FROM dds.accounts WHERE email = %s"""
    if row := accounts.connection.execute(query, [email]).fetchone():
        other_identity, has_password, removed_at = row
        if removed_at:
            return email
        if other_identity or (has_password and verified != "true"):
            raise Refused(
                f"{email} has another login here. An admin can remove that account, "
                "and add it again for single sign-on."
            )
    else:
        accounts.add(email, rights, None)
    accounts.connection.execute(
        "UPDATE dds.accounts SET sso_identity = %s, password_hash = NULL WHERE email = %s",
        [identity, email],
    )
    return email
