"""The importer's pages: its deliveries, their changes, and the buttons for a stopped one."""

import re
from html import unescape

import pytest

from dds_pipelines_tests.importers.conftest import Register, many
from dds_pipelines_tests.web.plant import ADMIN

PAGE = "/dds/importers/register"


def button(page, field):
    """The fields of the form that has this one."""
    (form,) = (form for form in page.split("<form") if f'name="{field}"' in form)
    return dict(re.findall(r'name="(\w+)" value="([^"]*)"', form.partition("</form>")[0]))


@pytest.mark.parametrize("field", ["reject", "accept_shrink"])
def test_a_button_leaves_a_file_alone_that_came_later_under_the_same_name(web, project, dds, field):
    register, admin = Register(project, dds), web.user(ADMIN, "admin")
    register.load(many(400))
    register.refuse(many(150))
    stale = button(admin.get(PAGE).text, field)
    path = register.deliver(many(0))
    page = admin.get(PAGE).text
    assert "has changed since then" in page and f'name="{field}"' not in page
    for _ in ("locked at the first file", "locked at the second"):
        assert "has been replaced" in admin.post(f"{PAGE}/unlock", data=stale).text
        register.unlock()
        assert path.exists() and register.run().code == 1
    admin.post(f"{PAGE}/unlock", data=button(admin.get(PAGE).text, field))
    assert register.run().code == 0 and not path.exists()
    assert len(register.current()) == (400 if field == "reject" else 0)


def test_deliveries_changes_a_key_and_a_stop_are_shown_to_admins_alone(web, project, dds):
    register, admin = Register(project, dds), web.user(ADMIN, "admin")
    register.load(many(150))
    run = register.load(many(150, "<b>new</b>"), "second.zip")["run"]
    register.refuse(many(20, "<b>new</b>"))
    page = admin.get(PAGE).text
    assert "would have closed 130 rows" in page and f"{PAGE}/deliveries/{run}" in page
    paths = [f"{PAGE}/deliveries/{run}", f"{PAGE}/stopped", f"{PAGE}/history?key=14"]
    changes, stopped, history = (admin.get(path).text for path in paths)
    assert changes.count("<del>unit</del> → &lt;b&gt;new") == 100 == stopped.count("Would close")
    rest = admin.get(paths[0] + unescape(re.search(r'href="([^"]*)">Next', changes)[1])).text
    assert rest.count("<del>") == 50
    assert "2 versions" in history and "key=149" in history
    user, undo = web.user("user@example.org", "user"), button(page, "run")
    assert {user.get(path).status_code for path in paths} == {403}
    assert user.post(f"{PAGE}/undo", data=undo).status_code == 403
    # The second click must not take the next delivery too.
    for _ in range(2):
        admin.post(f"{PAGE}/undo", data=undo)
        assert register.current("Name") == [("unit",)] * 150
    assert f"by {ADMIN}" in admin.get(PAGE).text


def test_an_older_delivery_is_slotted_in_at_the_date_that_the_page_gives_it(web, project, dds):
    register, admin = Register(project, dds), web.user(ADMIN, "admin")
    register.load(many(2, "new"), "units_2024-06-01.zip")
    register.refuse(many(2, "old"), "units_2024-05-01.zip")
    page = admin.get(PAGE).text
    assert "use <b>Valid from on the importer" in page
    form = button(page, "dated")
    assert admin.post(f"{PAGE}/unlock", data=form).status_code == 400 and register.is_locked
    admin.post(f"{PAGE}/unlock", data=form | {"valid_from": "2024-05-01T00:00"})
    assert register.run().code == 0
    assert register.as_of("2024-05-01T00:00Z", '"Name"') == [("old",)] * 2
    assert register.current("Name") == [("new",)] * 2
