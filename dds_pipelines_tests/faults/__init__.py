import pytest

_JUDGES = ("scenario", "gateways", "exports", "importers", "live_scenario", "live_faults")
pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in _JUDGES))
