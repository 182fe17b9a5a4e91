"""The date that a template shows when it reads the clock."""

from collections.abc import Mapping
from datetime import datetime

from datamodules.cache import Cache, digest


def today() -> str:
    return datetime.now().date().isoformat()


def template_date(templates: Mapping[str, str], source: str, cache: Cache) -> str | None:
    """The day on which the source was first prepared, or None if no template reads the clock.

    The cache remembers it, so that the next day's run has the same tokens.
    """
    if not any("strftime_now" in template for template in templates.values()):
        return None
    settings = {"template": digest(dict(templates))}
    entry = cache.entry("chat-date", source, settings, None, lambda _: {"date": today()})
    return entry.details["date"]
