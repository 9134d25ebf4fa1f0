# ruff: noqa: F401, F811
"""Follows the manual from a portal's download to the partner's SFTP server."""

import json
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pandas as pd
import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines_tests.conftest import REPOSITORY
from dds_pipelines_tests.exports.conftest import VIENNA
from dds_pipelines_tests.live import eventually, live_platform
from dds_pipelines_tests.sshd import sshd
from dds_pipelines_tests.test_docs import BLOCK, GETTING_STARTED

pytestmark = pytest.mark.services


def test_a_download_becomes_a_gas_day_on_the_partners_server(project, dds, ledger, sshd):
    today = utc_now().astimezone(VIENNA).date()
    starts = pd.date_range(today - timedelta(3), today + timedelta(2), freq="15min", tz=VIENNA)
    thousandths = pd.Series(range(len(starts) - 1), starts[:-1]) % 97 + 100
    rows = (f"{end:%d.%m.%Y %H:%M};0,{n}\n" for end, n in zip(starts[1:], thousandths, strict=True))
    assert dds("init", project.root).code == 0
    project.write("downloads/gas.csv", "Messzeitpunkt;Verbrauch (kWh)\n" + "".join(rows))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    section = GETTING_STARTED.search((REPOSITORY / "docs/export-delivery.md").read_text())[1]
    for language, file, text in BLOCK.findall(section):
        if file:
            settings, sends, _ = text.partition("send_to:")
            local = f"send_to: {json.dumps(sshd.send_to())}" if sends else ""
            project.write(file, (settings + local).encode())
        elif language == "sh":
            subprocess.run(["bash", "-ec", text], cwd=project.root, env=environment, check=True)

    with live_platform(project.root):
        (run,) = eventually(lambda: [run for run in ledger.find() if run.finished_at])
    assert (run.state, run.trigger, run.result["missing"]) == ("success", "schedule", 0)
    start, end = (moment.astimezone(VIENNA) for moment in (run.range_start, run.range_end))
    assert (start.hour, end.hour) == (6, 6)
    sums = thousandths[start:end][:-1].resample("h").sum()
    lines = [f"gas;Verbrauch;{hour.isoformat()};0,{total}\r\n" for hour, total in sums.items()]
    wanted = "".join(["point;variety;timestamp;value\r\n", *lines]).encode()
    assert sshd.files() == {f"LP_{start:%Y%m%d}_1.csv": wanted}
