"""Strikes one real command with one fault, and judges the data right then and after recovery.

The seed picks the scenario, the kind of fault, the data and the message at which the fault
strikes. FAULT_SEEDS names the seeds, as in `17` or `0-499`.
"""

import random
import shutil
from contextlib import contextmanager
from functools import partial

import pytest

from dds_pipelines.storage.cluster import Cluster
from dds_pipelines_tests.conftest import Server
from dds_pipelines_tests.faults import exports, gateways, importers
from dds_pipelines_tests.faults.conftest import seeds
from dds_pipelines_tests.faults.kinds import KINDS, SLOW_KINDS
from dds_pipelines_tests.faults.tripwire import Tripwire
from dds_pipelines_tests.s3 import bucket  # noqa: F401
from dds_pipelines_tests.sshd import sshd  # noqa: F401

pytestmark = pytest.mark.services

SCENARIOS = (
    *(gateways.FirstLoad, gateways.Refresh, gateways.Truncate),
    *(gateways.FirstLoadFromMariaDB, gateways.RefreshFromMariaDB),
    *(gateways.Verify, gateways.CloseYear, gateways.CloseDifferingYear),
    *(gateways.CopyToFolder, gateways.CopyToS3, gateways.CopyToDatabase),
    *(exports.ExportToSpool, exports.ExportBySftp, exports.ExportToS3, exports.ExportToDatabase),
    *(importers.FirstImport, importers.NextDelivery, importers.AllRowsChange),
    *(importers.SlottedDelivery, importers.ReplacingDelivery, importers.TransactionalDelivery),
    importers.Undo,
)
MOST_TRIES = 6
# For each scenario, the messages of a run without a fault.
rehearsals = {}


def cases():
    """Each round of seeds has every scenario once, with its next kind of fault."""
    for seed in seeds("FAULT_SEEDS", f"0-{len(SCENARIOS) - 1}"):
        turn, place = divmod(seed, len(SCENARIOS))
        scenario = SCENARIOS[place]
        kinds = [kind for kind in KINDS if kind not in scenario.spared]
        kind = kinds[(turn + place) % len(kinds)]
        yield pytest.param(seed, scenario, kind, id=f"{seed}-{scenario.__name__}-{kind.__name__}")


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    """One that may be restarted."""
    server = Server(Cluster(tmp_path_factory.mktemp("postgres")))
    yield server
    server.admin.close()
    server.cluster.release()
    shutil.rmtree(server.cluster.folder)


@pytest.fixture
def prepared(own_server, tmp_path, request):
    @contextmanager
    def prepare(kind_of_scenario, name, seed):
        chance = random.Random(f"{name} {seed}")
        scenario = kind_of_scenario(tmp_path / name, own_server, chance, request.getfixturevalue)
        with scenario.cleanup:
            try:
                scenario.prepare()
                yield scenario
            except Exception:
                print(scenario.story())
                raise

    return prepare


@pytest.mark.parametrize(("seed", "kind_of_scenario", "kind"), list(cases()))
def test_nothing_is_lost_doubled_or_wrongly_green(prepared, seed, kind_of_scenario, kind, tally):
    if kind_of_scenario not in rehearsals:
        with prepared(kind_of_scenario, "rehearsal", 0) as scenario:
            wire = Tripwire(scenario.relays)
            scenario.start()
            scenario.await_end()
            assert scenario.has_exited_well == scenario.can_succeed
        rehearsals[kind_of_scenario] = wire
    # The work may end before its moment comes, and a lock may be in nobody's way.
    for number in range(MOST_TRIES):
        with prepared(kind_of_scenario, f"try-{number}", seed) as scenario:
            moment = rehearsals[kind_of_scenario].choose(scenario.random)
            wire = Tripwire(scenario.relays, moment, partial(kind, scenario))
            try:
                scenario.start(is_impatient=kind in SLOW_KINDS)
                scenario.await_end()
            finally:
                if has_struck := wire.finish():
                    tally(kind.__name__, kind_of_scenario.__name__)
                print(f"FAULT_SEEDS={seed}: {moment}, {wire.message and wire.message.text}")
            scenario.await_end()
            if has_struck:
                scenario.await_quiet()
                scenario.judge()
                scenario.recover()
                return scenario.check_nothing_is_left_over()
    pytest.skip("the fault did not strike")
