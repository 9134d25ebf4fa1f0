from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import Unreachable
from dds_pipelines.runs.clearance import Disclosure, audience_of

LEVELS = ["public", "internal", "confidential", "strictly_confidential"]
levels = st.sampled_from(LEVELS)
# Role, clearance and whether it is removed. None is an address without an account.
accounts = st.none() | st.tuples(st.sampled_from(["user", "admin"]), levels, st.booleans())


class Fixed:
    def __init__(self, level):
        self.level = level

    def of_errors(self, run):
        if self.level is None:
            raise Unreachable("The source is down.")
        return Confidentiality(self.level)


def may_read(account, flow, level):
    role, clearance, _ = account if account and not account[2] else ("user", "public", None)
    if flow != "export":
        return role == "admin"
    return LEVELS.index(clearance) >= LEVELS.index(level or LEVELS[-1])


def test_a_mail_quotes_data_exactly_if_each_recipient_may_read_it(ledger):
    connection = ledger.connection

    @given(
        st.lists(accounts, min_size=1, max_size=3),
        st.sampled_from(["export", "gateway", "importer"]),
        st.none() | levels,
    )
    def check(recipients, flow, level):
        addresses = [f"{number}@example.org" for number in range(len(recipients))]
        with connection.transaction(force_rollback=True):
            connection.cursor().executemany(
                """INSERT INTO dds.accounts (email, role, clearance, removed_at)
                   VALUES (%s, %s, %s, CASE WHEN %s THEN now() END)""",
                [(to, *one) for to, one in zip(addresses, recipients, strict=True) if one],
            )
            audience = audience_of(connection, addresses)
        shown = Disclosure(SimpleNamespace(flow=flow), audience, Fixed(level))
        assert shown.shows_errors == all(may_read(one, flow, level) for one in recipients)

    check()
