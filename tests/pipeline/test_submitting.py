"""How the master's answer to a new experiment is read. The replies are those of a real one."""

import pytest

from determined_llm.runtime import master
from determined_llm.utils.errors import Outage, UserError
from tests.runtime.servers import serving


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("invalid experiment configuration: version 0 experiment config is invalid", UserError),
        ("invalid resource configuration: slots requested exceeds cluster capacity", UserError),
        ("failed to get the user: connection refused", Outage),
    ],
)
def test_a_refused_config_is_no_outage_despite_its_status(tmp_path, monkeypatch, text, kind):
    reply = {"error": {"code": 13, "reason": "Internal", "error": text}}
    with serving(lambda _: (500, reply)) as url:
        login = {"DET_MASTER": url, "DET_USER": "me", "DET_USER_TOKEN": "token"}
        for name, value in (login | {"DET_DEBUG_CONFIG_PATH": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(UserError, match=text) as raised:
            master.submit({"name": "a"}, tmp_path)
        assert type(raised.value) is kind
        if kind is UserError:
            assert master.masters_objection({"name": "a"}) == text
