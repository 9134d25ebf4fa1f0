"""A project with inputs of one size, and the ways to time work on it."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import httpx

from benchmarks.harness import Bench, dds, measure
from benchmarks.live_runs import await_idle, launch, until_finished
from dds_pipelines.storage.connections import connect, fetch_value
from dds_pipelines_tests.live import live_platform

WAYS = COMMAND, MEMORY, DAGSTER, PAGE = ("Command", "Its MB", "Dagster", "Page")
# By feature and way, a figure for each size.
Times: TypeAlias = dict[str, dict[str, list[str]]]


class Trial:
    """The project, its source database, and the times taken so far."""

    def __init__(self, stage: Bench, rows: int, times: Times) -> None:
        self.rows, self._times = rows, times
        self.source, self.url = stage.new_database("source"), stage.new_database("features")
        self.root = stage.project("features", {}, self.url)
        # The settings of the servers to which files can be sent.
        self.places: Mapping[str, Any] = {}

    def write(self, name: str, text: str) -> None:
        (path := self.root / "config" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def sql(self, statement: str) -> None:
        with connect(self.source) as source:
            source.execute(statement)

    def value(self, query: str) -> Any:
        """From the project's database."""
        with connect(self.url) as connection:
            return fetch_value(connection, query)

    @property
    def last_run(self) -> int:
        return self.value("SELECT max(id) FROM dds.runs")

    def save(self, name: str, query: str) -> Path:
        statement = f"COPY ({query}) TO STDOUT (FORMAT csv, HEADER, DELIMITER ';')"
        (path := self.root / name).parent.mkdir(exist_ok=True)
        with connect(self.source) as source, source.cursor().copy(statement) as lines:
            path.write_bytes(b"".join(lines))
        return path

    def let_files_settle(self) -> None:
        """A file is read once it has been still for five seconds."""
        time.sleep(5)

    def command(self, title: str, *arguments: object) -> None:
        seconds, _, peak = measure(dds(self.root, *arguments))
        self._note(title, COMMAND, seconds)
        self._times[title][MEMORY].append(f"{peak:.0f}")

    @contextmanager
    def live(self) -> Iterator[None]:
        """Runs the platform, which the methods below need."""
        with (
            live_platform(self.root) as self._platform,
            httpx.Client(
                base_url=self._platform.url, timeout=300, follow_redirects=True
            ) as self._client,
        ):
            self._request("/dds/login", self._platform.login)
            await_idle(self.url, inventories=len(list(self.root.glob("config/gateways/*"))))
            yield

    def dagster(self, title: str, job: str, **config_by_op: Any) -> None:
        self.until_run_ends(title, DAGSTER, partial(launch, self._platform, job, **config_by_op))

    def button(self, title: str, path: str, form: Mapping[str, object]) -> None:
        """One that starts a run."""
        self.until_run_ends(title, PAGE, partial(self._request, path, form))

    def until_run_ends(self, title: str, way: str, start: Callable[[], object]) -> None:
        await_idle(self.url)
        self._note(title, way, until_finished(self.url, start))

    def page(
        self, title: str, path: str, form: Mapping[str, object] | None = None, shows: str = ""
    ) -> None:
        """Until the last byte of the answer. With a `form`, a button that does its work at once."""
        await_idle(self.url)
        began = time.perf_counter()
        answer = self._request(path, form)
        self._note(title, PAGE, time.perf_counter() - began)
        assert shows.encode() in answer.content, answer.text

    def _request(self, path: str, form: Mapping[str, object] | None) -> httpx.Response:
        answer = self._client.get(path) if form is None else self._client.post(path, data=form)
        assert answer.is_success, answer.text
        return answer

    def _note(self, title: str, way: str, seconds: float) -> None:
        self._times[title][way].append(f"{seconds:.{1 + (seconds < 0.095)}f}")
