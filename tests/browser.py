"""Opens a page in headless Chromium at a desktop's width and a phone's, and prints what it saw.

A second argument is a folder for pictures of the two.
"""

import base64
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from selenium import webdriver

QUIET = (
    "--disable-background-networking --disable-component-update --disable-sync --disable-quic"
    " --no-first-run"
)


def view(browser: webdriver.Chrome, page: str, width: int, pictures: Path | None) -> dict[str, Any]:
    screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get_log("performance")
    browser.get(page)
    if pictures:
        height = browser.execute_script("return document.documentElement.scrollHeight")
        whole = {
            "captureBeyondViewport": True,
            "clip": {"x": 0, "y": 0, "width": width, "height": height, "scale": 1},
        }
        picture = browser.execute_cdp_cmd("Page.captureScreenshot", whole)["data"]
        (pictures / f"{width}.png").write_bytes(base64.b64decode(picture))
    seen = browser.execute_script("""
        document.querySelectorAll('details').forEach(details => details.open = true);
        const root = document.documentElement;
        return {title: document.title, text: document.body.innerText,
          overflow: root.scrollWidth - root.clientWidth,
          active_elements: document.querySelectorAll('script, img, iframe, object, a').length}""")
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = [
        event["params"]["request"]["url"]
        for event in events
        if event["method"] == "Network.requestWillBeSent"
    ]
    assert page in asked, "the browser's requests are not being logged"
    requests = [url for url in asked if url != page and not url.startswith("data:")]
    return {**seen, "console": browser.get_log("browser"), "requests": requests}


def main(page: str, pictures: str | None = None) -> None:
    options = webdriver.ChromeOptions()
    # Chromium refuses to start its sandbox as root.
    for flag in [
        "--headless",
        "--disable-gpu",
        *QUIET.split(),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    driver = shutil.which("chromedriver")
    assert driver, "chromedriver is not installed"
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        url, folder = Path(page).resolve().as_uri(), Path(pictures) if pictures else None
        print(json.dumps([view(browser, url, width, folder) for width in (1200, 380)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
