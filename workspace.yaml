# The code locations of `dds up` and `dagster dev`. Add your own below ours.
load_from:
  - python_module:
      module_name: dds_pipelines.definitions
      location_name: dds_pipelines
  - python_module:
      module_name: dds_pipelines.demo.definitions
      location_name: demo
