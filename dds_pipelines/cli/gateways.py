from dds_pipelines.cli.common import command_group

app = command_group("Mirror ERP systems.")
