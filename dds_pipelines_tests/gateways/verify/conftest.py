import pytest

from dds_pipelines.gateways.staging.foreign_writes import OWN_WRITES


@pytest.fixture
def verify(dds):
    """Verifies the gateway `erp`, and gives its differences as tuples."""

    def call(*options, name="erp"):
        result = call.result = dds("gateway", "verify", name, "--json", *options)
        found = result.json["differences"]
        assert result.json["errors"] == 0, result.err
        assert (result.code, result.json["equal"]) == ((1, False) if found else (0, True))
        return [
            (
                d["tenant"],
                d["fiscal_year"],
                d["key"],
                d["change"],
                {name: (v["source"], v["staged"]) for name, v in d["columns"].items()},
            )
            for d in found
        ]

    return call


@pytest.fixture
def unnoticed(project):
    """Changes staging as a fault of the disk would: no trigger sees it."""

    def change(statement):
        project.sql(f"{OWN_WRITES}; {statement}")

    return change
