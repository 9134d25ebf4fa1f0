import pytest
import yaml


@pytest.fixture
def draft(source):
    source.sql("CREATE TABLE units (id integer)")

    def draft(url):
        assert source.dds("gateway", "draft", "new", "--url", url).code == 0
        return yaml.safe_load((source.project.root / "config/gateways/new.yaml").read_text())

    return draft


def test_a_variable_elsewhere_in_the_url_does_not_let_its_password_into_the_file(source, draft):
    source.project.set_variables(WHO="me")
    url = source.url + "&application_name=dds:${WHO}&password=hunter23"
    assert draft(url)["source"]["url"] == "${NEW_URL}"


def test_a_url_whose_password_is_a_variable_stays(source, draft):
    source.project.set_variables(SECRET="hunter24")
    url = source.url + "&password=${SECRET}"
    assert draft(url)["source"]["url"] == url


def test_the_source_id_of_a_gateway_that_lacks_a_variable_is_not_given_again(source, draft):
    other = {"source_id": 70, "source": {"kind": "sql", "url": "${NOT_SET}"}, "datasets": {}}
    source.project.write("config/gateways/other.yaml", other)
    source.project.write("config/gateways/torn.yaml", "a: [")
    assert draft(source.url)["source_id"] == 71


def test_names_that_only_look_like_tenants_parents_or_secrets_are_passed_over(source, draft):
    source.sql("".join(f"CREATE TABLE list{n} (rowid int PRIMARY KEY);" for n in range(20)))
    source.sql("""CREATE TABLE fees (rowid int PRIMARY KEY, organization text, doc_date date);
        CREATE TABLE cheques (rowid int PRIMARY KEY, fk_bank_account int, number text);
        CREATE TABLE bank_accounts (rowid int PRIMARY KEY, number text, iban text)""")
    written = draft(source.url)
    assert "tenants" not in written
    assert written["datasets"]["transactions"] == {"fees": {"date_column": "doc_date"}}
    entries = {name: entry for name, entry in written["datasets"]["master_data"].items() if entry}
    assert entries == {"bank_accounts": {"exclude_columns": ["number", "iban"]}}
