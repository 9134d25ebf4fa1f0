from datetime import datetime

from dds_pipelines.config.home import Home


def top_up(home: Home, now: datetime) -> None:
    pass
