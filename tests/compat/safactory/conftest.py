import pytest

from outside import Served


@pytest.fixture
async def server(tmp_path, fleet):
    """Stops before the engines that it samples from."""
    server = Served(tmp_path / "run")
    yield server
    await server.stop()


@pytest.fixture
async def router(fleet):
    """slime's SGLang servers, after it has given them its first weights."""
    router = await fleet.start("router")
    router.label = "1"
    return router


@pytest.fixture
def job(router):
    """A request to start, as SAfactory's rollout function sends it."""
    return {
        "num_process": "100",
        "num_epoch": "3",
        "remote_engine_url": router.url,
        "remote_buffer_url": "http://127.0.0.1:18889",
        "task_type": "math",
        "num_repeat_per_sample": 2,
        "max_tokens": 3,
        "sampling_params": {"max_tokens": 3, "temperature": 1.0, "top_p": 1.0},
        "tokenizer_path": router.model,
        "skip_instance_ids": [],
        "restart_training": False,
    }
