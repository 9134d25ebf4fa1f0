# Dagster's settings, for `dds up` and for `dagster dev`.

# The project's database: DDS_DATABASE_URL, or else the private server under var/.
storage:
  custom:
    module: dds_pipelines.orchestration.storage
    class: ProjectStorage

run_coordinator:
  module: dagster.core.run_coordinator
  class: QueuedRunCoordinator
  config:
    # Under `dds up`, the runs of one source get half of these.
    max_concurrent_runs: 4
    dequeue_interval_seconds: 1
    tag_concurrency_limits:
      - key: dds/serial
        value: {applyLimitPerUniqueValue: true}
        limit: 1

# Each job's own retry policy applies instead.
run_retries:
  enabled: false

# Runs log to Dagster's events and to the ledger.
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager

sensors: {use_threads: true, num_workers: 4}
schedules: {use_threads: true, num_workers: 4}

telemetry:
  enabled: false

nux:
  enabled: false
