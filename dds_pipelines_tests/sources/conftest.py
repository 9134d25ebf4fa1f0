from dds_pipelines_tests.sources.web_server import serve  # noqa: F401
