"""Build the site into _docs, and check its links. nbdev also imports this file, for its two processors."""

import json
import os
import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import yaml
from nbdev.quarto_render import render_quarto
from nbdev.serve import proc_nbs
from plotly.offline import get_plotlyjs

ROOT = Path(__file__).parents[1]
PLOTLY = "application/vnd.plotly.v1+json"
# Only a page with a figure loads plotly. Quarto tells each page how far it lies from the root.
DRAW = """<div class="privlens-figure"></div>
<script type="module">
const root = document.querySelector('meta[name="quarto:offset"]').content;
await (globalThis.privlensLoaded ??= new Promise((onload) => {
  document.head.append(Object.assign(document.createElement("script"), { src: root + "assets/figures.js", onload }));
}));
privlensDraw(document.getElementById("NAME"), FIGURE);
</script>"""


def hide_module_name(cell):
    if "default_exp" in cell.directives_:
        del cell["source"]


def draw_figures(cell):
    """Turn plotly's JSON, which Quarto ignores, into a live figure. A table becomes a raw block too."""
    for number, output in enumerate(cell.get("outputs", ())):
        block = "".join(output.get("data", {}).get("text/html", ""))  # for this type, Quarto would fetch jQuery
        if figure := output.get("data", {}).get(PLOTLY):
            name = f"figure-{cell['id']}-{number}"
            block = DRAW.replace("<div ", '<div id="NAME" ').replace("NAME", name)
            block = block.replace("FIGURE", json.dumps(figure).replace("<", "\\u003c"))
        if block:
            output["data"] = {"text/markdown": f"```{{=html}}\n{block}\n```"}


def relinked(text, file, root):
    """`text` with its links from the site's root. A source notebook is a section of its package's page."""

    def link(found):
        parts = (file.parent / found[1]).resolve().relative_to(root).parts
        if parts[0] == "api" and len(parts) > 2:
            return f"](/api/{parts[1]}.ipynb#{'-'.join(parts[2:]).removesuffix('.ipynb')})"
        return f"](/{'/'.join(parts)}{found[2] or ''})"

    return re.sub(r"\]\(([\w./-]+\.(?:ipynb|md))(#[\w-]+)?\)", link, text)


def gather(root):
    """Make one page of each package's notebooks: that is easier to browse, and Quarto takes seconds for a page."""
    packages = {}
    for file in root.glob("guide/*.md"):
        file.write_text(relinked(file.read_text("utf-8"), file, root), "utf-8")
    for file in sorted(root.rglob("*.ipynb")):
        notebook, parts = nbformat.read(file, 4), file.relative_to(root).with_suffix("").parts
        for cell in (cell for cell in notebook.cells if cell.cell_type == "markdown"):
            cell.source = relinked(cell.source, file, root)
        if parts[0] != "api" or len(parts) == 2:
            nbformat.write(notebook, file)
            continue
        about = next(yaml.safe_load_all(notebook.cells[0].source))
        heading = f"## {about['title']} {{#{'-'.join(parts[2:])}}}\n\n`privlens.{'.'.join(parts[1:])}`: "
        cells = [nbformat.v4.new_markdown_cell(heading + about["description"]), *notebook.cells[1:]]
        packages.setdefault(parts[1], []).extend(cells)
    for name, cells in packages.items():
        shutil.rmtree(root / "api" / name)
        title = nbformat.v4.new_raw_cell(f"---\ntitle: {name}\n---")
        page = nbformat.v4.new_notebook(cells=[title, *cells], metadata=notebook.metadata)
        nbformat.write(page, root / "api" / f"{name}.ipynb")


class Page(HTMLParser):
    """A page's ids, its links, and what it loads."""

    def __init__(self, file):
        super().__init__()
        self.ids, self.links, self.loads = set(), [], []
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        self.ids.add(found.get("id"))
        if address := found.get("href") or found.get("src"):
            (self.links if tag == "a" else self.loads).append(address)


def faults(site):
    """Links to no page or heading of the site, and anything that is loaded from outside it."""
    pages = {file.resolve(): Page(file) for file in site.rglob("*.html")}
    for file, page in pages.items():
        for address in dict.fromkeys(page.links + page.loads):
            url, where = urlsplit(address), f"{file.relative_to(site.resolve())}: {address}"
            if url.scheme or url.netloc:
                if address in page.loads and url.scheme != "data":
                    yield f"{where} is loaded from outside"
                continue
            target = (file.parent / unquote(url.path)).resolve() if url.path else file
            target = target / "index.html" if target.is_dir() else target
            if not target.is_file() or not target.is_relative_to(site.resolve()):
                yield f"{where} leads nowhere"
            elif url.fragment and target in pages and unquote(url.fragment) not in pages[target].ids:
                yield f"{where} names no heading"


def build():
    if not shutil.which("quarto"):
        sys.exit("The site needs Quarto on PATH: see the contributing guide.")
    shutil.rmtree(ROOT / "_proc", ignore_errors=True)
    os.chdir(ROOT)
    gather(staged := proc_nbs(n_workers=0).resolve())
    render_quarto(staged, ROOT / "_docs", n_workers=1)  # two take as long, on twice the CPU
    script = f"{get_plotlyjs()}\n;{(ROOT / 'privlens/assets/draw.js').read_text()}"
    (ROOT / "_docs/assets").mkdir(exist_ok=True)
    (ROOT / "_docs/assets/figures.js").write_text(f"(function (define) {{\n{script}\n}}).call(globalThis);\n", "utf-8")
    if found := list(faults(ROOT / "_docs")):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    build()
