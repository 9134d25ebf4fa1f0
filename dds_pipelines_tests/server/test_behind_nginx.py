"""The platform as it is deployed: behind deploy/nginx.conf with TLS, and with a mail server."""

import os
import re
import shutil
import subprocess
import zipfile
from contextlib import contextmanager

import pytest
import trustme

from dds_pipelines_tests.conftest import REPOSITORY
from dds_pipelines_tests.live import command, eventually, free_port, live_platform
from dds_pipelines_tests.runs.test_mail import MailServer
from dds_pipelines_tests.web.browser import chromium, log_in
from dds_pipelines_tests.web.plant import AUTHOR, JOB, write_exports

PASSWORD = "correct horse"
GREET_DAGSTER = """() => new Promise((resolve) => {
    const socket = new WebSocket(`wss://${location.host}/graphql`, "graphql-ws");
    socket.onopen = () => socket.send('{"type": "connection_init"}');
    socket.onmessage = socket.onclose = (event) => resolve(event.data ?? `closed: ${event.code}`);
})"""


@contextmanager
def nginx(folder, port, platform):
    certificate = trustme.CA().issue_cert("localhost")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    site = (REPOSITORY / "deploy/nginx.conf").read_text().replace("3000", str(platform.port))
    site = re.sub(r"/etc/ssl/\S+pem", "tls.pem", site).replace("443", f"127.0.0.1:{port}")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    own_files = "access_log off;" + "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ {own_files}\n{site} }}"
    )
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually((folder / "pid").exists, seconds=30)
            yield
        finally:
            process.terminate()


@pytest.mark.services
@pytest.mark.filterwarnings("ignore:Session.login_data")
def test_a_mailed_link_leads_through_the_login_to_the_file(project, dds, tmp_path):
    port = free_port()
    base_url = f"https://localhost:{port}"
    write_exports(project)
    (project.root / "config/exports/secret.yaml").unlink()
    job = JOB.replace("start: 2024", f"notify: [{AUTHOR}]\n    start: 2124")
    project.write("config/exports/daily.yaml", job)
    command(project.root, "user", "add", AUTHOR, "--password-stdin", input=PASSWORD, check=True)
    with MailServer(project) as mail:
        mail.configure({"base_url": base_url})
        assert dds("export", "run", "daily", "--from", "2024-05-01", "--to", "2024-05-02").code == 0
    link = re.search(r"https://\S+/download", mail.messages[0].get_content())[0]

    with (
        live_platform(project.root) as platform,
        nginx(tmp_path, port, platform),
        chromium() as app,
    ):
        page = app.new_context(ignore_https_errors=True).new_page()
        page.goto(link)
        with page.expect_download() as download:
            log_in(page, AUTHOR, PASSWORD)
        assert zipfile.ZipFile(download.value.path()).read("data.csv").count(b"\n") == 1 + 2 * 24
        assert {cookie["secure"] for cookie in page.context.cookies()} == {True}
        page.goto(f"{base_url}/runs")
        assert "connection_ack" in page.evaluate(GREET_DAGSTER)
