from decimal import Decimal

import pytest

from dds_pipelines_tests.gateways.sources.sql.test_values import maria  # noqa: F401


@pytest.mark.services
def test_a_double_with_declared_places_is_staged_as_the_server_shows_it(source, maria):  # noqa: F811
    maria("CREATE TABLE postings (id INT PRIMARY KEY, tenant INT, amount DOUBLE(24,8))")
    maria("INSERT INTO postings VALUES (1, 1, 2.72), (2, 1, 6.69)")
    url = maria("SELECT 1").context.engine.url.render_as_string(hide_password=False)
    source.configure({"postings": {"decimals": ["amount"]}}, source={"kind": "sql", "url": url})
    source.run()
    assert source.staged("amount") == [Decimal("2.72"), Decimal("6.69")]
