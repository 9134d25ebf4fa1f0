from dds_pipelines.web.routing import Routes

routes = Routes()
