"""How long a control takes to answer: in the kernel, and then in Chromium until the figure is painted."""

import shutil
import time
from itertools import cycle

import numpy as np
from playwright.sync_api import sync_playwright
from plotly.offline import get_plotlyjs

from privlens import stored_results, widgets
from privlens.views.theme import asset

PAINT = """async (json) => {
  const start = performance.now();
  await privlensDraw(document.querySelector("div"), JSON.parse(json));
  await new Promise(requestAnimationFrame);
  return performance.now() - start;
}"""


def measure(page, name, view, control, values, limit):
    """Twelve moves, with the bare plotly figure of the same data as the peer."""
    kernel, total, peer, values = [], [], [], cycle(values)
    page.evaluate(PAINT, view._plot.json.value)
    for _ in range(12):
        value, start = next(one for one in values if one != control.value), time.perf_counter()
        control.value = value
        kernel.append(1000 * (time.perf_counter() - start))
        total.append(kernel[-1] + page.evaluate(PAINT, view._plot.json.value))
        start = time.perf_counter()
        view.figure.to_json()
        peer.append(1000 * (time.perf_counter() - start))
    print(
        f"{name}: kernel {np.median(kernel):.0f} ms ({np.median(kernel) / np.median(peer):.1f}× plotly's own figure); "
        f"painted in {np.median(total):.0f} ms, at worst {max(total):.0f}; limit {limit}",
        flush=True,
    )


def main(page):
    view = widgets.tradeoff()
    measure(page, "trade-off, measure", view, view.measure, view.measure.options, 200)
    view = widgets.layers()
    arms = [view._arms.value[:-1], view._arms.value]
    measure(page, "layers, arms", view, view._arms, arms, 200)
    measure(page, "layers, matrix", view, view.show, ["rsa", "cka"], 200)
    view = widgets.probes()
    measure(page, "probes", view, view.show, ["difference", "gain", "value"], 200)
    view = widgets.attention()
    measure(page, "attention, layers", view, view.layers, [(2, 2), (1, 2)], 200)
    view = widgets.figures(stored_results("memorization"))
    measure(page, "figures of audits", view, view.name, [name for _, name in view.name.options], 200)
    view = widgets.privatizer()
    for mechanism in view.mechanism.options:
        view.mechanism.value = mechanism
        strengths = view.epsilon.value * np.geomspace(0.3, 2, 12)
        measure(page, f"privatizer, ε of {mechanism}", view, view.epsilon, strengths, 1000)
    view = widgets.budget()
    measure(page, "budget, ε", view, view.strength, np.geomspace(0.5, 16, 12), 1000)
    measure(page, "budget, N", view, view.examples, range(20_000, 400_000, 30_000), 1000)


if __name__ == "__main__":
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_content('<div style="width: 1000px"></div>')
        page.add_script_tag(content=f"{get_plotlyjs()}\n;{asset('draw.js')}")
        main(page)
