import http.client
from urllib.parse import urlsplit

import pytest

from fedling.foundation import FedlingError
from fedling.foundation.local_site import MAX_BODY_BYTES, HttpResponse, local_site
from support.browser import chromium, open_page  # noqa: F401

JSON = {"Content-Type": "application/json"}


def ask(url, path="", body=None, headers=None):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    connection.request("GET" if body is None else "POST", parts.path + path, body, headers or {})
    with connection.getresponse() as response:
        return response.status, response.read()


@pytest.fixture
def heard():
    return []


@pytest.fixture
def routes(heard):
    return {
        "GET /": lambda request: HttpResponse(request.query.get("say", "hello").encode(), "text/html"),
        "POST /words": lambda request: HttpResponse.json(heard.extend(request.json(list[str]))),
    }


@pytest.fixture
def site(routes):
    with local_site(routes) as url:
        yield url


def test_routes_get_their_query_and_checked_body(site, heard):
    assert ask(site, "?say=%C3%A9") == (200, "é".encode())
    assert ask(site, headers={"Host": "localhost:9"})[0] == 200  # as through a tunnel
    assert ask(site, "words", b'["a"]', JSON)[0] == 200
    assert [ask(site, "words", body, JSON)[0] for body in (b"[1]", b"[", b'["\xff"]')] == [400] * 3
    assert ask(site, "words")[0] == 404
    assert heard == ["a"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Length": str(MAX_BODY_BYTES + 1)}, 413),
        ({"Content-Length": "-1"}, 413),
    ],
)
def test_a_refused_request_reaches_no_route(site, heard, headers, status):
    assert ask(site, "words", b"", JSON | headers)[0] == status
    assert not heard


def test_a_secret_is_needed_on_every_path_and_beyond_loopback(routes):
    with local_site(routes, secret="right") as url:
        assert ask(url)[0] == 200
        assert ask(url.replace("right", "wrong"))[0] == ask(url.replace("right/", ""))[0] == 404
    with pytest.raises(FedlingError, match="takes a secret"), local_site(routes, host="0.0.0.0"):
        pass


def test_a_failing_route_is_answered_and_logged(caplog):
    with local_site({"GET /": lambda _: 1 / 0}) as url:
        assert ask(url) == (500, b"That failed. The terminal says why.")
    assert "ZeroDivisionError" in caplog.text


def test_a_name_that_is_no_hosts_is_explained(routes):
    with pytest.raises(FedlingError, match="not a host"), local_site(routes, host="é" * 70, secret="s"):
        pass


def test_a_taken_port_is_explained(site, routes):
    with pytest.raises(FedlingError, match="--port"), local_site(routes, urlsplit(site).port):
        pass


@pytest.mark.slow
def test_in_a_browser_only_its_own_page_gets_through(site, heard, chromium, open_page, tmp_path):  # noqa: F811
    post = """url => fetch(url, {method: 'POST',
        headers: {'Content-Type': 'application/json'}, body: '["a"]'})
        .then(response => response.status, () => 'blocked')"""
    (tmp_path / "other.html").write_text("<p>Another origin, with no policy of its own.")
    other = chromium.new_page()
    other.goto((tmp_path / "other.html").as_uri())
    assert other.evaluate(post, site + "words") == "blocked"
    assert not heard
    assert open_page(site).evaluate(post, "words") == 200
    assert heard == ["a"]
