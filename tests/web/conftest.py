import pytest
from web.chromium import browsing


# Playwright keeps an event loop running, which must not outlast these tests.
@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with browsing(tmp_path_factory.mktemp("served")) as opened:
        yield opened
