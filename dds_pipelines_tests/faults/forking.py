"""Real `dds` processes that start at once, since they fork from one that has done the imports."""

import faulthandler
import multiprocessing
import os
import pkgutil
import signal
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["__main__", f"{__package__}.preloaded"])
# With these, small data takes the ways of large data: several batches, threads and transactions.
_SMALL_BATCHES = {
    "gateways.sources.sql.dialects.postgres_copy:_BLOCK_BYTES": 8000,
    "gateways.staging.pipeline:ENOUGH_ROWS": 100,
    "gateways.staging.pipeline:_POLL_SECONDS": 0.002,
    "gateways.staging.commit:_FEW_ROWS": 1300,
    "gateways.copies.extract:_PAGES": 4,
    "gateways.copies.slice_buffer:_OFFERED_BYTES": 20_000,
    "importers.delivery.reading:BLOCK_BYTES": 256,
    "importers.delivery.reading:BATCH_ROWS": 40,
}
_SHORT_LIMITS = {
    "core.waiting:SILENCE_SECONDS": 1,
    "exports.targets.sftp:SILENT_SECONDS": 2,
    "exports.targets.sftp:LOGIN_SECONDS": 2,
    "storage.s3:_TIMEOUT_SECONDS": 2,
}


def start(arguments, variables, log, is_impatient):
    process = _CONTEXT.Process(target=_main, args=(arguments, variables, log, is_impatient))
    process.start()
    return process


def _main(arguments, variables, log, is_impatient):
    from dds_pipelines.cli.main import main

    for place, value in (_SMALL_BATCHES | (_SHORT_LIMITS if is_impatient else {})).items():
        path, name = place.split(":")
        module = pkgutil.resolve_name(f"dds_pipelines.{path}")
        assert hasattr(module, name), place
        setattr(module, name, value)
    file = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(file, 1)
    os.dup2(file, 2)
    faulthandler.register(signal.SIGUSR1, 2)
    os.environ.update(variables)
    sys.argv[1:] = arguments
    main()
