# For `dagster dev`. `dds up` serves the same module from one shared code server.
load_from:
  - python_module:
      module_name: dds_pipelines.definitions
      location_name: dds_pipelines
