import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import ROOT, need


def test_the_link_check_finds_each_kind_of_fault(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    from pages import faults

    (tmp_path / "b.html").write_text('<h2 id="here">')
    links = ["b.html#here", "https://example.org", "b.html#gone", "c.html"]
    script = '<script src="//example.org/a.js"></script>'
    (tmp_path / "a.html").write_text("".join(f'<a href="{link}">' for link in links) + script)
    assert list(faults(tmp_path)) == [
        "a.html: b.html#gone names no heading",
        "a.html: c.html leads nowhere",
        "a.html: //example.org/a.js is loaded from outside",
    ]


@pytest.mark.slow
def test_the_site_builds_with_sound_links_and_live_figures_and_asks_nothing_of_others(page):
    need(shutil.which("quarto"), "Quarto")
    subprocess.run([sys.executable, ROOT / "tools/pages.py"], check=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=ROOT / "_docs")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        home, requests = f"http://127.0.0.1:{server.server_port}/", []
        page.on("request", lambda request: requests.append(request.url))
        for name in ("api/audits.html", "guide/tutorial.html", "index.html"):
            page.goto(home + name, wait_until="networkidle")
        page.locator(".js-plotly-plot .legendtoggle").first.click()
        page.wait_for_function("document.querySelector('.js-plotly-plot').data.some(t => t.visible === 'legendonly')")
        server.shutdown()
    assert all(url.startswith((home, "data:", "blob:")) for url in requests)
