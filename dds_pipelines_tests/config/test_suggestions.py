import pytest

from dds_pipelines.config.validation import validate
from dds_pipelines.core.errors import InvalidConfig
from dds_pipelines.project import config_models

GATEWAY = {"source_id": 1, "source": {"kind": "sql", "url": "sqlite:///a"}}
ELSEWHERE = "It belongs elsewhere, or to another `kind`: check its indentation."


@pytest.mark.parametrize(
    ("pattern", "document", "field", "remedy"),
    [
        ("gateways/*", GATEWAY | {"datasets": {"a": {"t": {"cron": "id"}}}}, "cron", ELSEWHERE),
        (
            "gateways/*",
            GATEWAY | {"datasets": {"a": {"t": {"via": {"tabel": "p", "key": "id"}}}}},
            "tabel",
            'Did you mean "table"?',
        ),
        ("exports/*", {"max_attempts": 3}, "max_attempts", ELSEWHERE),
        ("exports/*", {"retry": {"max_atempts": 3}}, "max_atempts", 'Did you mean "max_attempts"?'),
        ("exports/*", {"retry": {"periode": "daily"}}, "periode", "Remove it."),
        ("sources/*", {"kind": "file", "pth": "a"}, "pth", 'Did you mean "path"?'),
        ("sources/*", {"kind": "sql", "path": "a"}, "path", ELSEWHERE),
        (
            "sources/*",
            {"kind": "file", "points": {"A": {"varieties": {"b": {"colum": "c"}}}}},
            "colum",
            'Did you mean "column"?',
        ),
    ],
)
def test_an_unknown_field_gets_advice_from_its_own_level(pattern, document, field, remedy):
    with pytest.raises(InvalidConfig) as refusal:
        validate(config_models()[pattern], document, "file", lambda _: None)
    assert {p.remedy for p in refusal.value.problems if p.field.endswith(field)} == {remedy}
