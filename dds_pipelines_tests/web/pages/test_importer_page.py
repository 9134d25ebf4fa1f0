"""The buttons for a stopped delivery act only on the bytes that the page described."""

import re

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
