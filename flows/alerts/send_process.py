"""The process that checks one address or sends it one message. It prints the fault, or an empty line.

Apprise logs parts of addresses and starts threads that an exit waits for, so it stays out of the supervisor.
Its own words are never passed on.
"""

import json
import os
import re
import signal
import sys
from contextlib import suppress

MOST_SECONDS = 40
_REPLY_SECONDS = 15.0
"""Apprise waits 4. A slower service would take a message and be sent it again."""


def _alert(url: str, message: dict[str, str] | None, parent: int) -> str:
    import apprise

    service = apprise.Apprise.instantiate(url)
    if service is None:
        return _why_refused(url)
    if message is None or os.getppid() != parent:  # Nobody would record that it had been sent.
        return ""
    service.socket_read_timeout = max(service.socket_read_timeout, _REPLY_SECONDS)
    notifier = apprise.Apprise()
    notifier.add(service)
    result = notifier.notify(
        message["body"], message["title"], message["level"], body_format=apprise.NotifyFormat.TEXT
    )
    if result:
        return ""
    status = re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs()))
    return (
        f"it answered HTTP {status[1]}" if status else "it could not be reached, or did not take the message"
    )


def _why_refused(url: str) -> str:
    from apprise.plugins import N_MGR

    scheme = re.match(r"([a-z0-9]{1,20})://", url, re.IGNORECASE)
    if scheme is None:
        return "it does not begin with a service's name, as slack://, ntfy:// and mailto:// do"
    name = scheme[1].lower()
    if name in ("http", "https"):
        return (
            "Apprise knows no service at that web address; for a webhook, begin it with json:// or jsons://"
        )
    if name not in N_MGR:
        return f"Apprise has no service named {name}://"
    service = N_MGR[name]
    if not service.enabled:
        return f"{service.service_name} needs a package that is not installed; see {service.setup_url}"
    return f"a part that {service.service_name} needs is missing or malformed; see {service.setup_url}"


def _ping(url: str) -> str:
    import httpx

    with suppress(httpx.HTTPError, httpx.InvalidURL):
        response = httpx.get(url, timeout=_REPLY_SECONDS, follow_redirects=True)
        return "" if response.is_success else f"it answered HTTP {response.status_code}"
    return "it could not be reached"


if __name__ == "__main__":
    signal.alarm(MOST_SECONDS)
    job = json.load(sys.stdin)
    answer, sys.stdout = sys.stdout, sys.stderr
    fault = _ping(job["url"]) if job["ping"] else _alert(job["url"], job["message"], job["parent"])
    print(fault, file=answer, flush=True)
    os._exit(0)
