import asyncio
import json
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tidecell.backends.kubernetes.client.api import Api, ApiError


def test_a_race_for_a_quota_does_not_mean_that_the_pod_exists():
    assert ApiError(409, 'Operation cannot be fulfilled on resourcequotas "a"').may_pass
    assert not ApiError(409, 'pods "resourcequotas-1" already exists').may_pass


@asynccontextmanager
async def api_of(answer, folder):
    async with RawTestServer(answer, host="127.0.0.1") as server:
        config = {
            "clusters": [{"name": "test", "cluster": {"server": str(server.make_url("/"))}}],
            "users": [{"name": "test", "user": {"token": "secret"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        api = Api(folder / "kubeconfig")
        yield api
        await api.close()


@pytest.mark.anyio
async def test_a_refusal_is_final_unless_the_server_has_just_been_away(tmp_path):
    answers = [403, None, 403, 201]

    async def answer(request):
        if not (status := answers.pop(0)):
            request.transport.abort()
        return web.Response(status=status or 500, text="said")

    async with api_of(answer, tmp_path) as api:
        with pytest.raises(ApiError, match="said"):
            await api.insist("POST", "/pods")
        assert await api.insist("POST", "/pods") == b"said"


@pytest.mark.anyio
@pytest.mark.parametrize("body", ["Too many", '{"code": 429, "details": {"retryAfterSeconds": 1}}'])
async def test_retry_after_holds_up_all_requests_for_that_resource_and_no_others(tmp_path, body):
    asked = []

    async def answer(request):
        asked.append((request.path.rpartition("/")[2], time.monotonic()))
        if len(asked) == 1:
            return web.Response(status=429, text=body, headers={"Retry-After": "1"})
        return web.Response()

    async with api_of(answer, tmp_path) as api:
        with pytest.raises(ApiError) as refusal:
            await api.ask("GET", "/api/v1/pods")
        assert refusal.value.may_pass
        paths = "/api/v1/namespaces/a/pods/b/binding", "/apis/coordination.k8s.io/v1/leases"
        await asyncio.gather(*(api.insist("POST", path) for path in paths))
    assert [name for name, _ in asked] == ["pods", "leases", "binding"]
    assert asked[2][1] >= asked[0][1] + 1


@pytest.mark.anyio
async def test_a_disruption_budgets_refusal_is_final_whatever_its_retry_after(tmp_path):
    async def answer(request):
        details = {"causes": [{"reason": "DisruptionBudget"}], "retryAfterSeconds": 600}
        status = {"code": 429, "message": "Cannot evict pod", "details": details}
        return web.json_response(status, status=429, headers={"Retry-After": "600"})

    async with api_of(answer, tmp_path) as api:
        for _ in range(2):
            with pytest.raises(ApiError, match="Cannot evict"):
                await api.insist("POST", "/api/v1/namespaces/a/pods/b/eviction")
