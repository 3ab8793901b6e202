"""Tells a URL from a folder, and refuses the URLs that cannot hold a run's files."""

import re

from slurmflash.errors import UsageError

_SCHEME = r"[A-Za-z][\w+.-]*"
# A password may hold a slash, as AWS's secret keys do. After a colon, digits and a slash are a port.
_PASSWORD = re.compile(r"(://[^/:\s\[]*:)(?!\d*[/\s]).*@")
_QUERY = re.compile(r"(://[^?\s]*\?)[^\s'\"]*=[^\s'\"]*")


def is_url(place: str) -> bool:
    """True for `s3://...`, `gs://...` and the like, whose files the operating system cannot open."""
    return bool(re.match(rf"({_SCHEME}::)*{_SCHEME}://", place)) and not place.startswith(("file://", "local://"))


def without_secrets(text: str) -> str:
    """Masks the password and the query, which may be a token, of each URL in a text."""
    return _QUERY.sub(r"\1***", _PASSWORD.sub(r"\1***@", text))


def check_url(key: str, url: str) -> None:
    """Raises UsageError, naming the setting `key`, unless an installed back end can take `url`. Connects to nothing."""
    scheme, _, rest = url.partition("://")
    said = f"{key}={without_secrets(url)}"
    if "::" in scheme:
        raise UsageError(f"{said} is a chain of URLs; give only the last, as slurmflash does its own caching")
    if without_secrets(url) != url:
        place = "in ~/.aws/credentials or the AWS_* variables"
        if scheme != "s3":
            place = f"in ~/.config/fsspec/{scheme}.json or the variable FSSPEC_{scheme.upper()}"
        raise UsageError(f"{said} holds a password or a token, which would reach the logs; put it {place}")
    if not rest.partition("/")[0] and scheme not in ("hdfs", "viewfs"):  # these have a default host
        raise UsageError(f"{said} names no bucket" + ("" if scheme == "s3" else " or host"))
    if scheme == "s3":
        return
    if scheme == "memory":
        raise UsageError(f"{said} would be lost with its process; use a folder or a bucket")
    if "?" in rest:
        raise UsageError(f"{said} has a question mark, at which fsspec would cut it off; use another name")
    import fsspec  # only here, as most runs do without it

    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise UsageError(f"{said} needs a package: {error.args[0] or error.__cause__}") from None
    except ValueError:
        raise UsageError(f"{key} must be a folder or a URL such as s3://..., but fsspec knows no {scheme}://") from None
