# ruff: noqa: F401, F811
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

from dds_pipelines.exports.targets import sftp
from dds_pipelines_tests.s3 import bucket
from dds_pipelines_tests.sshd import new_key, sshd

CSV = {"format": "csv", "file_name": "{start:%Y}/LP_{start:%m%d}.csv"}
NAME = "2024/LP_0501.csv"
SECONDS = pd.date_range("2024-05-01", periods=20_000, freq="s")
ROWS = "time,load\n" + "".join(f"{moment},{n}\n" for n, moment in enumerate(SECONDS))


class Cutter:
    """A relay to a local port. Its first connections end or fall silent in mid-transfer."""

    def __init__(self, port, cuts, on_cut=lambda: None, *, falls_silent=False):
        self._server, self.cuts, self._on_cut, self._is_silent = port, cuts, on_cut, falls_silent
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self._sockets = self._listener.getsockname()[1], [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._close(*self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._server))
                self._sockets += [client, server]
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, sink):
        carried = 0
        with suppress(OSError):
            while data := source.recv(2**14):
                if (carried := carried + len(data)) > 300_000 and self.cuts:
                    self.cuts -= 1
                    self._on_cut()
                    if self._is_silent:
                        return
                    break
                sink.sendall(data)
        self._close(source, sink)

    def _close(self, *sockets):
        for one in sockets:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()


@pytest.fixture(params=[pytest.param("sshd", marks=pytest.mark.services), "bucket"])
def remote(request):
    server = request.getfixturevalue(request.param)
    if request.param == "bucket":
        server.send_to = lambda port=server.port: (
            {"url": server.url} | server.settings | {"endpoint_url": f"http://127.0.0.1:{port}"}
        )
    return server


def visible(remote):
    return {name: data for name, data in remote.files().items() if "/." not in name}


@pytest.mark.services
def test_a_cut_transfer_shows_nothing_and_the_retry_sends_the_same_file(setup, project, remote):
    setup.csv(ROWS)
    setup.job(retry={"max_attempts": 3, "interval_seconds": 0})
    seen = []

    def lose_the_source():
        seen.append(visible(remote))
        (project.root / "data/readings.csv").unlink(missing_ok=True)

    with Cutter(remote.port, 2, lose_the_source) as cutter:
        setup.target(**CSV, send_to=remote.send_to(cutter.port))
        result = setup.run()
    (run,) = result.json["runs"]
    assert (run["state"], run["attempt"], run["revision"], seen) == ("success", 3, 1, [{}, {}])
    assert remote.files() == {NAME: Path(run["file"]).read_bytes()}
    assert remote.files()[NAME].count(b"\n") == 20_001
    assert run["sent_to"].endswith(NAME) and "Traceback" not in result.err


@pytest.mark.services
def test_a_failed_delivery_costs_no_name_and_nothing_is_overwritten(setup, project, remote):
    setup.csv(ROWS)
    with Cutter(remote.port, 1) as cutter:
        setup.target(**CSV, send_to=remote.send_to(cutter.port))
        assert f"did not take {NAME}" in setup.failure()
    assert visible(remote) == {}
    setup.target(**CSV, send_to=remote.send_to())
    assert setup.dds("check").code == setup.run().code == 0
    first = remote.files()[NAME]
    assert [path.name for path in setup.spooled()] == ["LP_0501.csv", "LP_0501.undelivered-1.csv"]

    # Another folder knows nothing of the first file. An equal one counts as sent.
    for directory, rows, attempts in (
        ("equal", ROWS, 1),
        ("other", ROWS.replace(",7\n", ",8\n"), 2),
    ):
        setup.csv(rows)
        setup.job(id=directory, retry={"max_attempts": 2, "interval_seconds": 0})
        setup.target(**CSV, directory=directory, send_to=remote.send_to())
        (run,) = setup.run().json["runs"]
        assert (run["state"], run["attempt"]) == ("success", attempts)
    assert remote.files() == {NAME: first, "2024/LP_0501_r002.csv": Path(run["file"]).read_bytes()}


@pytest.mark.services
def test_a_file_whose_series_became_too_confidential_is_not_sent(setup, bucket):
    setup.csv(ROWS)
    setup.job(retry={"max_attempts": 3, "interval_seconds": 0})
    with Cutter(bucket.port, 1, lambda: setup.csv(ROWS, confidentiality="confidential")) as cutter:
        endpoint = {"endpoint_url": f"http://127.0.0.1:{cutter.port}"}
        setup.target(**CSV, send_to={"url": bucket.url} | bucket.settings | endpoint)
        assert "holds confidential data" in setup.failure()
    assert bucket.files() == {}


@pytest.mark.services
def test_sftp_sends_only_to_a_known_host_and_gives_up_on_a_silent_one(
    setup,
    sshd,
    tmp_path,
    monkeypatch,
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sftp, "SILENT_SECONDS", 0.5)
    setup.csv(ROWS)
    listed = subprocess.check_output(["ssh-keygen", "-lf", sshd.root / "ed25519"], text=True)
    fingerprint, other = listed.split()[1], new_key(tmp_path / "other", passphrase="open sesame")
    locked = {"private_key_file": f"{tmp_path}/other"}
    for fields, message in (
        (
            {"host_key": None},
            f"unknown, so nothing was sent. The server shows the ssh-ed25519 key {fingerprint}",
        ),
        ({"host_key": other}, "is not the expected one"),
        ({"host_key": f"SHA256:{'A' * 43}"}, "is not the expected one"),
        (locked, "`passphrase` is missing or wrong"),
        (locked | {"passphrase": "open sesame"}, "Authentication failed"),
        ({"url": f"{sshd.send_to()['url']}/none"}, "does not exist"),
    ):
        setup.target(**CSV, send_to=sshd.send_to(**fields))
        assert message in setup.failure()
    with Cutter(sshd.port, 1, falls_silent=True) as cutter:
        setup.target(**CSV, send_to=sshd.send_to(cutter.port))
        assert f"did not take {NAME}" in setup.failure()
    assert visible(sshd) == {}

    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{sshd.port} {sshd.host_keys['ecdsa']}")
    for key in (None, fingerprint, sshd.host_keys["ecdsa"]):
        setup.target(**CSV, send_to=sshd.send_to(host_key=key))
        assert setup.run().code == 0
    assert len(sshd.files()) == 3
