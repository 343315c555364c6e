"""Runs a page in headless Chromium."""

import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote


def in_browser(page, steps):
    """What the JavaScript function body `steps` returns, run after the page's own script."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert browser, "these tests need Chromium on PATH; `make test` installs it where there is apt"
    text = re.sub("<meta http-equiv[^>]*>", "", page.read_text()) if steps else page.read_text()
    probe = f"<script>document.title = encodeURIComponent(JSON.stringify((() => {{ {steps} }})()))</script>"
    (copy := page.with_name("probed.html")).write_text(text + probe * bool(steps))
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += ["disable-component-update", f"user-data-dir={page.with_name('profile')}", "dump-dom"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    run = subprocess.run(
        [browser, *(f"--{flag}" for flag in flags), copy.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    return json.loads(unquote(re.search("<title>(.*?)</title>", run.stdout)[1])) if steps else run.stdout
