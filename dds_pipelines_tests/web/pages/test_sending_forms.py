"""Double clicks, reloads and ended sessions repeat nothing and lose nothing."""

import re
from concurrent.futures import ThreadPoolExecutor
from html import unescape

from dds_pipelines_tests.web.conftest import PASSWORD, form_on
from dds_pipelines_tests.web.plant import ADMIN, AUTHOR, ROOT


def test_a_double_click_adds_one_user_and_a_reload_keeps_the_password(web):
    admin = web.user(ADMIN, "admin")
    admin.get("/dds/users")
    form = {"email": "new@example.org", "role": "admin", "clearance": "", "may_download": "on"}
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: admin.post("/dds/users", data=form), range(3)))
    [url] = {answer.headers["location"] for answer in answers}
    [password] = {re.search(r'secret">(.*?)<', admin.get(url).text)[1] for _ in range(2)}
    login = {"email": "new@example.org", "password": password}
    assert web.anonymous().post("/dds/login", data=login).status_code == 303
    assert web.rights("new@example.org") == "admin, confidential, download"
    assert password not in web.user(ROOT, "system-admin").get(url).text
    assert "already exists" in admin.post("/dds/users", data=form).text


def test_a_form_outlasts_its_session(web, plant):
    author, url = web.user(AUTHOR), "/dds/jobs/daily/edit"
    form = form_on(author.get(url)) | {"notes": 'Typed "at" <length>\r\nin two lines'}
    web.accounts.revoke_credentials(AUTHOR)
    held = author.post(url, data=form)
    assert held.status_code == 401 and f'action="{url}"' in held.text
    author.post("/dds/login", data={"email": AUTHOR, "password": PASSWORD})
    kept = re.findall(r'type="hidden" name="(.*?)" value="(.*?)"', held.text, re.DOTALL)
    assert author.post(url, data={name: unescape(text) for name, text in kept}).status_code == 303
    assert form_on(author.get(url))["notes"] == 'Typed "at" <length>\nin two lines'
