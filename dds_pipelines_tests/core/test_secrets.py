import pytest

from dds_pipelines.core.errors import Unreachable
from dds_pipelines.storage.connections import connect


@pytest.mark.parametrize("login", ["me:Tiger Lily", "me:Tiger/Lily", "me@site:Tiger%20Lily"])
def test_no_part_of_a_carelessly_written_password_is_quoted(login, tmp_path):
    with pytest.raises(Unreachable) as caught:
        connect(f"postgresql://{login}@/erp?host={tmp_path}")
    assert "Tiger" not in str(caught.value) and "Lily" not in str(caught.value)
