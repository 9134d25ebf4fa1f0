from dds_pipelines_tests.sources.http.web_server import serve  # noqa: F401
