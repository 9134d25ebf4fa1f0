import pytest

from dds_pipelines.core import secrets
from dds_pipelines.core.errors import Unreachable
from dds_pipelines.storage.connections import connect


@pytest.mark.parametrize("login", ["me:Tiger Lily", "me:Tiger/Lily", "me@site:Tiger%20Lily"])
def test_no_part_of_a_carelessly_written_password_is_quoted(login, tmp_path):
    with pytest.raises(Unreachable) as caught:
        connect(f"postgresql://{login}@/erp?host={tmp_path}")
    assert "Tiger" not in str(caught.value) and "Lily" not in str(caught.value)


@pytest.mark.parametrize(
    "query",
    [
        "odbc_connect=UID%3Dme%3BPWD%3DTiger+Lily%3BDatabase%3Derp",
        "odbc_connect=UID%3dme%3bPwd%3d%7bTiger%3bLily%7d%3bDatabase%3derp",
        "odbc_connect=UID=me;PWD={Tiger;Lily};Database=erp",
        "odbc_connect=UID=me;PWD={Tiger}};Lily};Database=erp",
        "odbc_connect=UID=me;PWD=Tiger Lily;Database=erp",
        "password=Tiger%3BLily&database=erp",
        "passwd=TigerLily&database=erp",
        "sslpassword=TigerLily&database=erp",
    ],
)
def test_a_password_among_the_options_of_a_url_is_masked(query, monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())
    secrets.remember_passwords_in(url := f"mssql+pyodbc:///?{query}")
    shown = secrets.redact(url)
    assert "Tiger" not in shown and "Lily" not in shown and shown.endswith("erp")


def test_a_password_among_the_words_of_a_connection_string_is_masked_on_its_own(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())
    secrets.remember_passwords_in("host=db password=TigerLily dbname=erp")
    assert secrets.redact('"TigerLily" is wrong') == '"***" is wrong'
