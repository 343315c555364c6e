"""Drives headless Chromium with real clicks and key presses, over the DevTools protocol on a pipe."""

import atexit
import base64
import functools
import json
import os
import select
import shutil
import subprocess
import tempfile

_TIMEOUT = 120
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "End": 35, "Home": 36}
_KEY_CODES |= {"ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40}
_HELPERS = """
const all = (selector) => [...document.querySelectorAll(selector)];
const one = (selector, text = "") => {
  const found = all(selector).find((element) => element.checkVisibility() && element.textContent.includes(text));
  if (!found) throw new Error(`the page shows no ${selector} with '${text}'`);
  return found;
};"""


def opened(path, width=1280, height=800, scheme="light"):
    """The browser, with that file on show under the file's own content security policy."""
    browser = _shared()
    browser.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
    browser.resize(width, height)
    browser.load(path)
    return browser


@functools.cache
def _shared():
    browser = Browser()
    atexit.register(browser.close)
    return browser


class Browser:
    def __init__(self):
        program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
        assert program, "these tests need Chromium on PATH; `make test` installs it where there is apt"
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
        flags += ["disable-sync", "disable-component-update", f"user-data-dir={self._profile.name}"]
        flags += ["remote-debugging-pipe", "disable-smooth-scrolling", *["no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads commands from descriptor 3, and answers on descriptor 4. The shell leaves it in the
        # background, so that the tests which count this process's children do not see Chromium's come and go.
        command = ["sh", "-c", 'exec 3<&0 4>&1; "$@" </dev/null >/dev/null 2>&1 &', "sh", program]
        command += [*(f"--{flag}" for flag in flags), "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._process.wait()
        self._unread, self._sent, self._session, self._events = b"", 0, {}, []
        tab = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Page", "Runtime", "Log"):
            self.send(f"{domain}.enable")

    def close(self):
        """Chromium ends when its pipe closes."""
        self._process.communicate(timeout=_TIMEOUT)
        self._profile.cleanup()

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _TIMEOUT)[0], "Chromium does not answer"
            more = self._process.stdout.read(1 << 20)
            assert more, "Chromium ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        if "method" in (message := json.loads(text)):
            self._events.append(message)
        return message

    def send(self, method, **params):
        self._sent += 1
        request = {"id": self._sent, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (answer := self._receive()).get("id") != self._sent:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def load(self, path):
        self._events.clear()
        self.send("Page.navigate", url=path.as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self._events):
            self._receive()
        self.settle()

    def resize(self, width, height):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def settle(self):
        """Waits until the next frame is drawn."""
        self.value("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    def value(self, expression):
        """The expression may use `all(selector)` and `one(selector, text)`. Any error on the page fails the test."""
        source = f"{{ {_HELPERS} ({expression}) }}"
        answer = self.send("Runtime.evaluate", expression=source, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer["result"]
        for event in self._events:
            logged = event["params"].get("entry", {}).get("level")
            assert event["method"] != "Runtime.exceptionThrown" and logged != "error", event
        return answer["result"].get("value")

    def text(self, selector):
        """What the reader sees of the first visible element that matches."""
        return self.value(f"one({json.dumps(selector)}).innerText")

    def texts(self, selector):
        return self.value(f"all({json.dumps(selector)}).map((element) => element.textContent)")

    def focused(self):
        return self.value("document.activeElement === document.body ? null : document.activeElement.innerText")

    def in_view(self, selector):
        """Whether the middle of the element is on the screen, with nothing over it."""
        return self.value(
            f"""((element, box = element.getBoundingClientRect()) =>
            element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2))
            )(one({json.dumps(selector)}))"""
        )

    def click(self, selector, text="", across=0.5):
        """Scrolls to the element, and clicks at that share of its width."""
        box = self.value(
            f"""((element) => (element.scrollIntoView({{block: "nearest"}}), element.getBoundingClientRect().toJSON())
            )(one({json.dumps(selector)}, {json.dumps(text)}))"""
        )
        place = {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, **place, button="left", clickCount=1)
        self.settle()

    def press(self, *keys):
        """Each is a character, or the name of a key."""
        for key in keys:
            text = {"Enter": "\r"}.get(key, "" if key in _KEY_CODES else key)
            code = _KEY_CODES.get(key, 0)
            self.send("Input.dispatchKeyEvent", type="keyDown", key=key, text=text, windowsVirtualKeyCode=code)
            self.send("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)
        self.settle()

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.send("Page.captureScreenshot")["data"]))
