from prometheus_client.parser import text_string_to_metric_families

from dds_pipelines_tests.health.test_rules import configure, work
from dds_pipelines_tests.runs.test_worker import fail, succeed


def scrape(client):
    families = text_string_to_metric_families(client.get("/system/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, s.labels.get("name"), s.labels.get("state")): s.value for s in samples}


def test_metrics_name_only_flagged_jobs_until_a_token_is_sent(web, project):
    for name, how in (("flagged", fail), ("plain", succeed)):
        configure(project, name, health_check=name == "flagged")
        work(project, name, how)
    public = scrape(web.anonymous())
    assert {key for key, value in public.items() if value} == {
        ("dds_database_up", None, None),
        ("dds_job_state", "flagged", "failed"),
    }
    assert {name for _, name, _ in public} == {None, "flagged"}
    detailed = scrape(web.script("monitor@example.org"))
    assert detailed["dds_job_state", "plain", "ok"] == 1
    results = [detailed["dds_job_latest_run_success", job, None] for job in ("flagged", "plain")]
    assert results == [0, 1]
    assert web.with_token("wrong").get("/system/metrics").status_code == 401
