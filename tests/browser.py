"""Headless Chromium, driven through its DevTools protocol over a pipe."""

import base64
import contextlib
import io
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile

import numpy as np
from PIL import Image

DESKTOP, PHONE = (1366, 800), (390, 780)
_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
_TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Browser:
    """One tab. `events` holds what has happened since its page was opened."""

    def __init__(self, process):
        self._process, self._numbers, self._unread = process, itertools.count(1), b""
        self._session, self.events = {}, []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log"):
            self.send(f"{domain}.enable")

    def send(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params}
        self._process.stdin.write(json.dumps(request | self._session).encode() + b"\0")
        while (reply := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 180)[0], "Chromium hangs"
            data = self._process.stdout.read(1 << 22)
            assert data, "Chromium has ended"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        if "method" in (reply := json.loads(message)):
            self.events.append(reply)
        return reply

    def open(self, page, size=DESKTOP):
        width, height = size
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1}
        self.send("Emulation.setDeviceMetricsOverride", **metrics, mobile=size == PHONE)
        self.send("Emulation.setTouchEmulationEnabled", enabled=size == PHONE, maxTouchPoints=2)
        self.events.clear()
        self.send("Page.navigate", url=page.as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self.events):
            self._receive()
        self.run(_TWO_FRAMES)

    @property
    def problems(self):
        """Errors in scripts, and whatever the page was not allowed to load."""
        kinds = ("Runtime.exceptionThrown", "Log.entryAdded")
        return [event["params"] for event in self.events if event["method"] in kinds]

    def run(self, expression):
        """Its value, once the page has drawn what it had to."""
        settled = f"{_TWO_FRAMES}.then(() => {expression})"
        reply = self.send(
            "Runtime.evaluate", expression=settled, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        return self.run(f"[...document.querySelectorAll({selector!r})].map(e => e.innerText)")

    def centre(self, selector):
        element = f"document.querySelector({selector!r})"
        self.run(f"{element}.scrollIntoView({{block: 'nearest'}})")
        box = self.run(f"{element}.getBoundingClientRect().toJSON()")
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def mouse(self, kind, x, y, **more):
        self.send("Input.dispatchMouseEvent", type=f"mouse{kind}", x=x, y=y, **more)

    def drag(self, start, end):
        for kind, point in (("Pressed", start), ("Moved", end), ("Released", end)):
            self.mouse(kind, *point, button="left", clickCount=1)

    def click(self, selector):
        self.drag(point := self.centre(selector), point)

    def press(self, key):
        for kind in ("keyDown", "keyUp"):
            self.send("Input.dispatchKeyEvent", type=kind, key=key)

    def touch(self, start, end):
        """Fingers that move from some points to others."""
        for kind, points in (("Start", start), ("Move", end), ("End", [])):
            fingers = [{"x": x, "y": y, "id": at} for at, (x, y) in enumerate(points)]
            self.send("Input.dispatchTouchEvent", type=f"touch{kind}", touchPoints=fingers)

    def screenshot(self):
        self.run("0")
        data = base64.b64decode(self.send("Page.captureScreenshot")["data"])
        return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


@contextlib.contextmanager
def chromium():
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in _QUIET)]
    flags += ["--remote-debugging-pipe", *["--no-sandbox"] * (os.geteuid() == 0)]
    # It reads commands from descriptor 3, and answers on 4.
    shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [*shell, shutil.which("chromium"), *flags, f"--user-data-dir={profile}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(command, **pipes, process_group=0) as process:
            try:
                yield Browser(process)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
