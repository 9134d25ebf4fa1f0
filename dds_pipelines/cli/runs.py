from dds_pipelines.cli.common import command_group

app = command_group("Follow the runs of all flows.")
