import pytest

from pronk_engine.hub import fetch_metadata
from pronk_server.app import App
from pronk_server.tokenizer import Tokenizer
from tests.server.client import SMOLLM2
from tests.server.scripted import scripted, serving


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.load(fetch_metadata(SMOLLM2))


@pytest.fixture(scope="session")
def encode(tokenizer):
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def app():
    return App()


@pytest.fixture(scope="module")
def client(app):
    with serving(app) as client:
        yield client


@pytest.fixture
def engine(app, tokenizer, encode):
    with scripted(app, tokenizer) as engine:
        engine.script = encode("Hi there, friend")
        yield engine
