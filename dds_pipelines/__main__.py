from dds_pipelines.cli.main import main

main()
