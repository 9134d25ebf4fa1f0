"""What shows only while rows are read or written changes the plan, and harms no other slice."""

from decimal import Decimal

import pytest

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.sources.model import SqlColumn
from dds_pipelines.gateways.sources.sql.source import SqlSource

NEW = ["new"] * 5


@pytest.fixture
def after_reading(erp, monkeypatch):
    """Changes every row, and sets what happens to the spilled table once it is read."""
    erp.run()
    erp.sql("UPDATE postings SET note = 'new'")
    extract = SqlSource.extract

    def arrange(action):
        def patched(source, table, keys, spill):
            extract(source, table, keys, spill)
            action(spill)

        monkeypatch.setattr(SqlSource, "extract", patched)

    return arrange


def test_a_slice_that_fails_late_keeps_its_old_rows_and_stops_no_other(erp, after_reading):
    after_reading(lambda spill: spill.fail(TenantYear("b", 2023), BadData("Cut off.")))
    assert erp.outcomes(code=1)["b", 2023] == "failed"
    assert erp.staged("note") == ["four", *NEW[1:]]


def test_a_failed_check_takes_back_only_its_own_slice(erp, after_reading):
    erp.project.sql("""
        CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN NEW.amount = NEW.amount + (NEW.id = 4)::integer; RETURN NEW; END $$;
        CREATE TRIGGER meddle BEFORE INSERT ON staging.postings
            FOR EACH ROW EXECUTE FUNCTION meddle()""")
    assert 'the staged sum of "amount" is 41.00' in erp.run(code=1).err
    assert erp.staged("note") == ["four", *NEW[1:]]
    assert erp.staged("sum(amount)") == [Decimal("115.40")]


def test_a_column_that_the_rows_bring_is_added(erp, after_reading):
    after_reading(lambda spill: spill.columns.update(late=SqlColumn("late", "text")))
    erp.run()
    assert erp.staged("note, late") == [("new", None)] * 5


def test_a_crash_is_named_in_the_last_line_and_keeps_the_old_rows(erp, after_reading):
    after_reading(lambda spill: 1 / 0)
    result = erp.dds("gateway", "run", "erp")
    assert (result.code, "division by zero" in result.out) == (1, True)
    assert "new" not in erp.staged("note")
