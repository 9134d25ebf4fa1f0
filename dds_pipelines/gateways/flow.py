from dds_pipelines.runs.flow import Flow, Loaded

FLOW = Flow("gateway", load=lambda home: Loaded(), probe=lambda home: (), models={})
