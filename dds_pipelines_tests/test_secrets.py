"""Plants a marked password in every place that takes one, provokes errors, and looks for it."""

import base64
import re
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import httpx
import pytest

from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.faults.live_scenario import Scenario
from dds_pipelines_tests.live import command, eventually, free_port, live_platform
from dds_pipelines_tests.runs.test_mail import MailServer

MARK = "Tigerlily"
ONCE = {"retry": {"max_attempts": 1}, "notify": ["desk@example.org"]}
RUN_EVENTS = """{ instance { info } runsOrError { ... on Runs { results { runConfigYaml
    tags { value } eventConnection { events { ... on MessageEvent { message }
    ... on ErrorEvent { error { message stack causes { message } } } } } } } } }"""


def secret(place):
    """With characters that URLs, JSON and repr each spell in their own way."""
    return f'{MARK}@{place}/"+ {MARK}'


def with_password(url, place):
    return url.replace("dds@", f"dds:{quote(secret(place), safe='')}@")


class Indiscreet(BaseHTTPRequestHandler):
    """Refuses each request by quoting all of it."""

    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        body = f"Refused: {self.path} {sent} {self.headers}".encode()
        self.send_response(400)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def indiscreet_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Indiscreet) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def plant(scenario, api):
    """Returns the names of the exports and of the gateways that are bound to fail."""
    dead = with_password(f"postgresql://dds@127.0.0.1:{free_port()}/x", "dead")
    source = (scenario.root / "config/sources/scada.yaml").read_text()
    scenario.write("config/sources/dead.yaml", source.replace("${SOURCE_URL}", dead))
    scenario.write("config/sources/odd.yaml", source.replace("${SOURCE_URL}", f"{dead}?no=such"))
    scenario.write("config/sources/typo.yaml", f"kind: sql\nurl: {dead}: [")
    scenario.write("config/targets/dead.yaml", {"kind": "database", "url": dead, "schema": "x"})
    scenario.write("config/blocks/dead.yaml", {"source": "dead"})
    scenario.write("config/templates/dead.yaml", {"blocks": ["dead"]})
    job = {"period": "adhoc", "timezone": "UTC", "start": "2024-01-01", "active": True} | ONCE
    exports = {"from-dead": ("dead", "out"), "to-dead": ("all", "dead")}
    for name, (template, target) in exports.items():
        scenario.write(
            f"config/exports/{name}.yaml", job | {"template": template, "target": target}
        )

    http = {"kind": "http", "url": api, "max_attempts": 1}
    oauth = {"kind": "oauth2", "token_url": f"{api}/token", "client_id": "dds"}
    basic = {"kind": "basic", "username": "dds", "password": secret("basic")}
    gateways = {
        "postgres": {"source": {"kind": "sql", "url": dead}},
        "mariadb": {"source": {"kind": "sql", "url": dead.replace("postgresql", "mysql+pymysql")}},
        "tenant": {"source": {"kind": "sql"}, "tenants": {"databases": {"a": dead}}},
        "target": {"source": {"kind": "sql", "url": "${SOURCE_URL}"}, "target": {"url": dead}},
        "basic": {"source": http | {"auth": basic}},
        "bearer": {"source": http | {"auth": {"kind": "bearer", "token": secret("bearer")}}},
        "oauth": {"source": http | {"auth": oauth | {"client_secret": secret("oauth")}}},
        "keys": {"source": http | {"headers": {"Key": secret("h")}, "query": {"key": secret("q")}}},
    }
    for number, (name, fields) in enumerate(gateways.items(), 10):
        table = {"path": "batches"} if fields["source"]["kind"] == "http" else {}
        tables = {"source_id": number, "datasets": {"all": {"batches": table}}}
        scenario.write(f"config/gateways/{name}.yaml", tables | ONCE | fields)
    return list(exports), list(gateways)


def pages(platform):
    """Every page that links lead to."""
    waiting, seen = ["/dds/", "/system/health", "/register/status", "/dds/api/runs"], {}
    with httpx.Client(base_url=platform.url, headers=platform.headers, timeout=60) as client:
        while waiting:
            if (path := waiting.pop()) not in seen:
                seen[path] = client.get(path).text
                waiting += re.findall(r'href="(/dds/[^"?#]*)', seen[path])
        seen["sso"] = client.get("/dds/login/sso").text
    return seen


def tables(url):
    query = "SELECT schemaname, tablename FROM pg_tables WHERE schemaname IN ('dds', 'dagster')"
    with connect(url) as connection:
        return {
            f"{schema}.{name}": str(
                connection.execute(f'SELECT t::text FROM {schema}."{name}" t').fetchall()
            )
            for schema, name in connection.execute(query).fetchall()
        }


def files(folder):
    found = {}
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        found[path] = path.read_text(errors="replace")
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                found |= {(path, name): str(archive.read(name)) for name in archive.namelist()}
    return found


@pytest.mark.services
@pytest.mark.filterwarnings("ignore:Session.login_data")
@pytest.mark.timeout(600)
def test_no_password_reaches_a_log_page_mail_event_or_export(server, tmp_path):
    database = with_password(server.new_database("migrated"), "platform")
    scenario = Scenario(tmp_path / "p", with_password(server.new_database(), "source"), database)
    scenario.next_round()
    with indiscreet_server() as api, MailServer(scenario, secret("mail")) as mail:
        exports, gateways = plant(scenario, api)
        sign_on = {"issuer": api, "client_id": "dds", "client_secret": secret("sso")}
        mail.configure(others={"single_sign_on": sign_on | {"groups": {"all": {}}}})
        span = dict(zip(("from", "to"), scenario.span, strict=True))
        options = [f"--{name}={moment}" for name, moment in span.items()]
        calls = [["check"], ["status"], *(["gateway", "run", name] for name in gateways)]
        calls += [["export", "run", name, *options] for name in exports]
        results = [command(scenario.root, *call, "--json") for call in calls]
        assert all(result.returncode for result in results)
        places = {str(result.args): result.stdout + result.stderr for result in results}

        with live_platform(scenario.root) as platform:
            add = ["user", "add", "new@example.org", "--password-stdin"]
            command(scenario.root, *add, input=secret("account"), check=True)
            login = {"email": "nobody@example.org", "password": secret("account")}
            httpx.post(f"{platform.url}/dds/login", data=login, headers={"Origin": platform.url})
            scenario.start_work(platform)
            for path in [f"exports/{n}" for n in exports] + [f"gateways/{n}" for n in gateways]:
                body = span if path.startswith("exports") else {}
                url = f"{platform.url}/dds/api/{path}/runs"
                httpx.post(url, json=body, headers=platform.headers, timeout=60).raise_for_status()
            assert not platform.processes(MARK)
            eventually(lambda: not scenario.states(), 240)
            failures = 2 * (len(exports) + len(gateways))
            eventually(lambda: sum("Failed" in subject for subject in mail.subjects) == failures)
            places |= pages(platform) | {"events": str(platform.graphql(RUN_EVENTS))}

    places |= tables(database) | files(scenario.root / "var")
    places |= {n: message.get_content() for n, message in enumerate(mail.messages)}
    assert "dds:***@" in places["dds.runs"] and "dds:***@" in places["dagster.event_logs"]
    assert any(isinstance(place, tuple) and place[1] == "data.csv" for place in places)
    encoded = base64.b64encode(f"dds:{secret('basic')}".encode()).decode()[:16]
    leaks = {
        place: found[0]
        for place, text in places.items()
        if (found := re.search(f".{{0,80}}({MARK}|{encoded})", text))
    }
    assert leaks == {}
