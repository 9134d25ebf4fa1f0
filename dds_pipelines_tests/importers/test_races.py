"""The platform imports a delivery while a command that names it waits for its turn."""

import pytest

from dds_pipelines.importers import run
from dds_pipelines_tests.importers.conftest import units, zipped
from dds_pipelines_tests.interleaving import interleave


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
@pytest.mark.parametrize("next_upload_begins", [True, False])
def test_the_command_leaves_it_out(register, monkeypatch, options, next_upload_begins):
    path = register.deliver(units("1;a;"))

    def overtake():
        assert register.run().code == 0
        if next_upload_begins:
            register.deliver(zipped(units("1;b;"))[:60])

    interleave(monkeypatch, run, "sole_writer", overtake)
    result = register.run(path, *options)
    assert (result.code, register.is_locked, path.exists()) == (0, False, next_upload_begins)
    assert "has changed or left the inbox" in result.err
