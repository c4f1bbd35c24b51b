import pytest

from treadle.core import http
from treadle.tokens.codec import ChatCodec


@pytest.fixture(scope="session")
def letters(tiny):
    return ChatCodec.load(str(tiny))


@pytest.fixture
def free_port():
    with http.listen("127.0.0.1", 0, None) as listener:
        return listener.getsockname()[1]
