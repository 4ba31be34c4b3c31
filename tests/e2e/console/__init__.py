"""The console, in Chromium. Set SANDGATE_SCREENSHOTS to a directory to keep a picture of each page."""

import contextlib
import os

from e2b import SandboxException
from harness.admin import token
from playwright.sync_api import expect

RULES = """
@id("granted") permit (principal, action == Action::"connect", resource in Allowlist::"granted");
@id("review-git") @approval("security") @reason("git is reviewed")
forbid (principal, action == Action::"exec", resource) when { context.program == "git" };
"""
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
expect.set_options(timeout=20_000)


def console(gateway):
    return f"http://{gateway.settings['admin']['listen']}"


def sign_in(page, gateway, role="admin", at="overview"):
    page.goto(f"{console(gateway)}/#token={token(role)}")
    expect(page.locator("footer b")).to_have_text(role)
    page.goto(f"{console(gateway)}/#/{at}")


def look(page, name):
    if directory := os.environ.get("SANDGATE_SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{name}.png")


def attempt(sandbox, *lines, **options):
    for line in lines:
        with contextlib.suppress(SandboxException):
            sandbox.commands.run(line, **options)
