import pytest

from dds_pipelines_tests.s3 import bucket  # noqa: F401

EVERY_TYPE = r"""
    CREATE TABLE things (
        id integer PRIMARY KEY, tenant text, day date, small smallint, big bigint, flag boolean,
        price numeric(12,2), wide numeric(38,20), loose numeric, single real,
        double double precision, stamp timestamp, instant timestamptz, clock time, code varchar(3),
        "odd %(name)s" text, blob bytea, guid uuid, document jsonb);
    INSERT INTO things VALUES
        (1, 'a', '2024-01-01', -32768, 9223372036854775807, true, -0.01,
         99999999999999999.00000000000000000001, 1.5, 0.5, 1e-300, '9999-12-31 23:59:59.999999',
         '2024-03-31 01:30:00.000001+02', '23:59:59.999999', '😀😀😀', E'a,"b"\n\\N\t', '\x00ff2c',
         '00112233-4455-6677-8899-aabbccddeeff', '{"a": [1]}'),
        (2, 'a', '2024-01-02', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL,
         NULL, NULL, NULL, NULL, NULL),
        (3, 'a', '2024-01-03', 0, 1, false, 9999999999.99, -1, 0.000000001, -1, 0.1,
         '1753-01-01', '1900-01-01Z', '00:00', '', 'Müller ', '', NULL, '1');
    INSERT INTO things (id, tenant, day, price) VALUES
        (4, 'A', '2024-01-01', 1), (5, 'a ', '2024-01-01', 2), (6, '007', '2023-01-01', 3),
        (7, '../x=y', NULL, 4), (8, NULL, '2024-01-01', 5);
    INSERT INTO things (id, tenant, day, "odd %(name)s", blob) VALUES
        (9, 'a', '2024-01-04', repeat('ü', 9000), decode(repeat('00ff', 9000), 'hex'));
    INSERT INTO things (id, tenant, day, price)
        SELECT n, 'many', '2024-01-01', n FROM generate_series(10, 300) n"""


@pytest.fixture
def things(source):
    """A table with a column of every type, and with tenants that are easily mixed up."""
    source.sql(EVERY_TYPE)
    return source


def copy(source, code=0):
    """What `dds gateway copy` says of the gateway's only copy."""
    result = source.dds("gateway", "copy", "erp", "--json")
    assert result.code == code, result.err
    return result.json["copies"][0] | {"log": result.err}
