"""Headless Firefox, with the few methods of Playwright's page that the tests of both browsers use.

Playwright needs a Firefox of its own making. Any Firefox speaks Marionette, which is JSON over a socket.
"""

import json
import socket
import subprocess
import time
from base64 import b64decode
from contextlib import contextmanager
from types import SimpleNamespace

_PREFERENCES = {"marionette.port": 0, "network.dns.disabled": True, "network.proxy.type": 0}
_KEYS = {"Tab": "\ue004"}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the wait has timed out"
        time.sleep(0.02)
    return value


@contextmanager
def firefox_page(program, profile):
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in _PREFERENCES.items())
    (profile / "user.js").write_text("\n".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port_file = profile / "MarionetteActivePort"
            port = int(wait_for(lambda: port_file.exists() and port_file.read_text()))
            with socket.create_connection(("127.0.0.1", port), 120) as link, link.makefile("rwb") as stream:
                yield FirefoxPage(stream)
        finally:
            process.kill()


class FirefoxPage:
    def __init__(self, stream):
        self._stream = stream
        self.mouse = SimpleNamespace(click=self._click)
        self.keyboard = SimpleNamespace(press=self._press)
        self._receive()  # its greeting
        self._ask("NewSession")

    def goto(self, url):
        self._ask("Navigate", url=url)

    def go_back(self):
        self._ask("Back")

    def evaluate(self, expression):
        return self._ask("ExecuteScript", script=f"return ({expression})", args=[])

    def set_viewport_size(self, size):
        """Firefox makes no window narrower than about 500 pixels, which still gets a phone's layout."""
        bars = self.evaluate("outerHeight - innerHeight")
        self._ask("SetWindowRect", width=size["width"], height=size["height"] + bars)

    def set_input_files(self, selector, path):
        (element,) = self._ask("FindElement", using="css selector", value=selector).values()
        self._ask("ElementSendKeys", id=element, text=str(path))

    def screenshot(self):
        return b64decode(self._ask("TakeScreenshot", full=False))

    def pdf(self):
        return b64decode(self._ask("Print"))

    def _click(self, x, y):
        move = {"type": "pointerMove", "x": round(x), "y": round(y)}
        self._perform("pointer", [move, *({"type": f"pointer{way}", "button": 0} for way in ("Down", "Up"))])

    def _press(self, key):
        self._perform("key", [{"type": f"key{way}", "value": _KEYS[key]} for way in ("Down", "Up")])

    def _perform(self, device, actions):
        self._ask("PerformActions", actions=[{"type": device, "id": device, "actions": actions}])

    def _ask(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%b" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._receive()
        assert not error, error["message"]
        return result.get("value")

    def _receive(self):
        length = b""
        while (digit := self._stream.read(1)).isdigit():
            length += digit
        return json.loads(self._stream.read(int(length)))
