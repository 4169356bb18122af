import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import treekit as tk
from tests.debug.trees import Layer, Plain, nested

pytestmark = pytest.mark.any_jax

ATTACK = "</span><script>window.hacked=1</script><img src=x onerror='window.hacked=1'>"

# The page's own script measures what the browser made of the picture.
PROBE = """
const pixel = (colour) => {
  const context = document.createElement("canvas").getContext("2d");
  context.fillStyle = colour;
  context.fillRect(0, 0, 1, 1);
  return [...context.getImageData(0, 0, 1, 1).data].slice(0, 3);
};
const themes = {};
for (const theme of document.querySelectorAll("section")) {
  const spans = [...theme.querySelectorAll(".treekit span")];
  themes[theme.id] = {
    background: pixel(getComputedStyle(theme).backgroundColor),
    colours: Object.fromEntries(spans.map((s) => [s.className, pixel(getComputedStyle(s).color)])),
    overflows: theme.scrollWidth > theme.clientWidth,
  };
}
const root = document.querySelector("#light .treekit");
const leaf = [...root.querySelectorAll(".tk-key")].find((span) => span.textContent == "w");
const visible = [leaf.checkVisibility()];
for (let i = 0; i < 2; i++) {
  leaf.closest("details").querySelector("summary").click();
  visible.push(leaf.checkVisibility());
}
document.querySelector("output").textContent = JSON.stringify({
  themes,
  visible,
  text: root.innerText,
  tags: [...new Set([...root.querySelectorAll("*")].map((element) => element.localName))].sort(),
  hacked: "hacked" in window,
  fetched: performance.getEntriesByType("resource").length,
});
"""


def example():
    return {
        "layers": [Layer(np.float32([1, 2, np.nan]))] * 48,
        ATTACK[:40]: type(ATTACK[7:39], (dict,), {})(),
        "attack": ATTACK[39:],
        "k" * 10_000: Plain(np.ones(2)),
    }


def page(picture):
    themes = {"light": "background:#fff;color:#000", "dark": "background:#111;color:#eee"}
    sections = "".join(
        f'<section id="{name}" style="{style};width:640px;padding:12px">{picture}</section>'
        for name, style in themes.items()
    )
    return f"<!doctype html><body>{sections}<output hidden></output><script>{PROBE}</script>"


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    chromium = shutil.which("chromium")
    if chromium is None:
        required = "chromium" in os.environ.get("TREEKIT_REQUIRED", "").split(",")
        (pytest.fail if required else pytest.skip)("chromium is not on PATH")
    folder = tmp_path_factory.mktemp("chromium")
    (folder / "page.html").write_text(page(tk.describe(example(), stats=True)._repr_html_()))
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={folder / 'profile'}",
        "--dump-dom",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [chromium, *flags, (folder / "page.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return json.loads(html.unescape(re.search("<output.*?>(.*?)</output>", done.stdout)[1]))


def luminance(colour):
    channels = np.array(colour) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


def test_a_click_folds_and_unfolds(seen):
    assert seen["visible"] == [True, False, True]
    assert "layers.0 … 47" in seen["text"]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_colour_is_legible(seen, theme):
    shown = seen["themes"][theme]
    assert {"tk-class", "tk-leaf", "tk-note", "tk-stats", "tk-alarm"} <= shown["colours"].keys()
    for name, colour in shown["colours"].items():
        darker, lighter = sorted(map(luminance, (colour, shown["background"])))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, name  # WCAG's level AA
    assert not shown["overflows"]


def test_users_text_is_shown_and_nothing_runs_or_loads(seen):
    assert "<script>window.hacked=1</script>" in seen["text"]
    assert "<img src=x" in seen["text"]
    assert seen["tags"] == ["details", "div", "span", "summary"]
    assert not seen["hacked"]
    assert not seen["fetched"]


def test_the_html_names_nothing_to_fetch_and_closes_what_it_opens():
    text = tk.describe([nested(30), nested(3)])._repr_html_()
    assert not re.search(r"<script|https?:|url\(|@import|src=|href=", text)
    assert text.count("<details") == text.count("</details>") == 34


def test_a_large_tree_starts_folded():
    tree = {a + b: {"w": 1, "b": 2} for a in "abcdef" for b in "abcdef"}
    assert tk.describe(tree)._repr_html_().count("<details open>") == 1
