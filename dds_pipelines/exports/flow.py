from dds_pipelines.runs.flow import Flow, Loaded

FLOW = Flow("export", load=lambda home: Loaded(), probe=lambda home: (), models={})
