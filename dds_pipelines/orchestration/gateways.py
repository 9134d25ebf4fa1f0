from typing import Any

from dds_pipelines.config.home import Home
from dds_pipelines.orchestration.wiring import Wiring


def wire(home: Home, job: Any) -> Wiring:
    raise NotImplementedError
