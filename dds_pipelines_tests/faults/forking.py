"""Real `dds` processes that start at once, since they fork from one that has done the imports."""

import faulthandler
import multiprocessing
import os
import signal
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["__main__", f"{__package__}.preloaded"])


def start(arguments, variables, log, is_impatient):
    process = _CONTEXT.Process(target=_main, args=(arguments, variables, log, is_impatient))
    process.start()
    return process


def _main(arguments, variables, log, is_impatient):
    from dds_pipelines.cli.main import main
    from dds_pipelines.core import waiting
    from dds_pipelines.exports.targets import sftp
    from dds_pipelines.storage import s3

    if is_impatient:
        waiting.SILENCE_SECONDS = 1
        sftp.SILENT_SECONDS = sftp.LOGIN_SECONDS = s3._TIMEOUT_SECONDS = 2
    file = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(file, 1)
    os.dup2(file, 2)
    faulthandler.register(signal.SIGUSR1, 2)
    os.environ.update(variables)
    sys.argv[1:] = arguments
    main()
