import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tidecell.backends.kubernetes.api import Api, ApiError


def test_a_race_for_a_quota_does_not_mean_that_the_pod_exists():
    assert ApiError(409, 'Operation cannot be fulfilled on resourcequotas "a"').may_pass
    assert not ApiError(409, 'pods "resourcequotas-1" already exists').may_pass


@pytest.mark.anyio
async def test_a_refusal_is_final_unless_the_server_has_just_been_away(tmp_path):
    answers = [403, None, 403, 201]

    async def answer(request):
        if not (status := answers.pop(0)):
            request.transport.abort()
        return web.Response(status=status or 500, text="said")

    async with RawTestServer(answer, host="127.0.0.1") as server:
        config = {
            "clusters": [{"name": "test", "cluster": {"server": str(server.make_url("/"))}}],
            "users": [{"name": "test", "user": {"token": "secret"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        api = Api(tmp_path / "kubeconfig")
        with pytest.raises(ApiError, match="said"):
            await api.insist("POST", "/pods")
        assert await api.insist("POST", "/pods") == b"said"
        await api.close()
