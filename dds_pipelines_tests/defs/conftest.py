from dds_pipelines_tests.orchestration.conftest import instance  # noqa: F401
