import pytest

from tests.chromium import browser  # noqa: F401


@pytest.fixture(scope="module")
def tab(browser):  # noqa: F811
    return browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)


@pytest.fixture
def open_page(tab):
    """Open a file; the test fails on a script error or a request for a subresource."""
    errors = []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: errors.append(message.text),
        "request": lambda request: request.is_navigation_request() or errors.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_page(path):
        tab.goto(path.as_uri())
        return tab

    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not errors
