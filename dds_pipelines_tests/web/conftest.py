import html
import re
import warnings
from html.parser import HTMLParser

import pytest
from argon2 import PasswordHasher, profiles
from starlette.responses import PlainTextResponse

from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.web.access import credentials, passwords
from dds_pipelines.web.access.accounts import Accounts
from dds_pipelines.web.access.model import Rights, Role
from dds_pipelines.web.app import create_app
from dds_pipelines.web.toolkit.site import Site
from dds_pipelines_tests.web.plant import write_exports

with warnings.catch_warnings(action="ignore"):  # It would rather run on httpx2.
    from starlette.testclient import TestClient

PASSWORD = "correct horse"


def secret_after(browser, url, form):
    page = browser.post(url, data=form, follow_redirects=True)
    return re.search(r'class="secret">(.*?)<', page.text)[1]


def problems_on(page):
    """The messages beside a form's fields."""
    found = re.findall(r'class="problem" id="(.*?)-problem">(.*?)</p>', page.text, re.DOTALL)
    return {name: html.unescape(text) for name, text in found}


class _Form(HTMLParser):
    def __init__(self):
        super().__init__()
        self.values, self.open = {}, None

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag in ("select", "textarea"):
            self.open = given["name"]
            self.values[self.open] = ""
        elif tag == "option" and "selected" in given:
            self.values[self.open] = given["value"]
        elif tag == "input" and given["type"] != "checkbox":
            self.values[given["name"]] = given["value"]
        elif tag == "input" and "checked" in given and "disabled" not in given:
            self.values.setdefault(given["name"], []).append(given.get("value", "on"))

    def handle_data(self, text):
        if self.lasttag == "textarea" and self.open:
            self.values[self.open] += text

    def handle_endtag(self, tag):
        if tag in ("select", "textarea"):
            self.open = None


def form_on(page):
    """What a browser would send if the page's form were saved untouched."""
    assert "Save" in page.text, page.text
    parser = _Form()
    parser.feed(page.text)
    return parser.values


def submit(browser, url, **changes):
    return browser.post(url, data=form_on(browser.get(url)) | changes)


class Web:
    """The web server in this process, and people to visit it."""

    def __init__(self, project):
        self.site = Site(project.root)
        self.connection = project.project_folder.connect()
        self.accounts = Accounts(self.connection)
        self.app = create_app(self.site, PlainTextResponse("Dagster"))

    def add(self, email, role="user", clearance=None, download=True):
        rights = Rights.of(Role(role), clearance and Confidentiality(clearance), download)
        return self.accounts.find(email) or self.accounts.add(email, rights, PASSWORD)

    def rights(self, email):
        return str(self.accounts.get(email).rights)

    def anonymous(self, address="desk", **options):
        return TestClient(self.app, follow_redirects=False, client=(address, 1), **options)

    def user(self, email, *rights, **more_rights):
        """A browser that is logged in."""
        self.add(email, *rights, **more_rights)
        browser = self.anonymous()
        answer = browser.post("/dds/login", data={"email": email, "password": PASSWORD})
        assert answer.status_code == 303
        return browser

    def script(self, email, *rights, **more_rights):
        self.add(email, *rights, **more_rights)
        return self.with_token(credentials.issue_token(self.connection, email, "", utc_now())[1])

    def with_token(self, secret):
        return self.anonymous(headers={"Authorization": f"Bearer {secret}"})

    def audit(self):
        query = "SELECT actor, action, subject FROM dds.audit WHERE action <> 'log in' ORDER BY id"
        return self.connection.execute(query).fetchall()

    def close(self):
        self.site.close()
        self.connection.close()


@pytest.fixture(scope="package", autouse=True)
def cheap_hashes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passwords, "hasher", PasswordHasher.from_parameters(profiles.CHEAPEST))
        yield


@pytest.fixture
def web(project):
    web = Web(project)
    yield web
    web.close()


@pytest.fixture
def plant(project):
    write_exports(project)
    return project
