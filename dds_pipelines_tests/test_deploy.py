import yaml

from dds_pipelines_tests.conftest import REPOSITORY


def test_workers_get_six_hours_to_finish_their_runs():
    compose = yaml.safe_load((REPOSITORY / "deploy/compose.yaml").read_text())
    *_, workers = yaml.safe_load_all((REPOSITORY / "deploy/kubernetes.yaml").read_text())
    assert compose["services"]["worker"]["stop_grace_period"] == "6h"
    assert workers["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == 6 * 3600
