"""Credentials in URLs: removed where a URL enters, held in memory, and restored only to open it."""

import os
import re
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

SIGNED_URLS_VARIABLE = "FSODKIT_SIGNED_URLS"
"""The environment variable that supplies signed URLs, separated by whitespace, for stored scenes."""

_MIN_SECRET_LENGTH = 8
_USER_INFO = re.compile(r"(?<=://)[^/?#\s]*@")
_QUERY = re.compile(r"\?((?:[^\s#\"{}!]|!(?![^\s&]*\.[A-Za-z]\w{1,3}$))*)")  # `!a.tif` is an archive member
_WORD = re.compile(r"\S*[^\s.,:;)'\"]")
_SECRET_PARAMETER = re.compile(
    r"(x-(amz|goog|oss)-.*|q-(ak|sign.*|key-time)|header\..*|cookie|sig|sign|(temp)?auth|jwt|hmac|hdnts|pwd|ticket"
    r"|.*(token|secret|passw(or)?d|userpwd|signature|credentials?|authorization|temp_url_sig)_*"
    r"|.*(api|access|auth|subscription|secret)[-_]?key([-_]?id)?|googleaccessid|rlkey)=.*",
    re.IGNORECASE,
)
_TOKEN_PARAMETER = re.compile(r"(key|code|verify|md5|hash)=(?!.*\.[a-z]\w{1,3}$).{12,}", re.IGNORECASE)
"""Names that may also select a resource, so the value must be long and not end like a file name."""
_SIGNING_PARAMETER = re.compile(
    r"((temp_url_)?expires|expiry|exp|policy|key-pair-id|keyname|urlprefix|response-.*"
    r"|s([veiprst]|rt|pr|ip|dd|es|k[tesv]|k[ot]id|[au]oid|cid|duoid|kdutid)|rsc[cdelt])=.*",
    re.IGNORECASE,
)
"""What a signature covers (Azure SAS, CloudFront, S3 version 2). Without one, these may select a resource."""
_SIGNATURE_PARAMETER = re.compile(r"(sig|temp_url_sig|.*signature|md5|hash)=.*", re.IGNORECASE)

_given_urls: dict[str, str] = {}
_stored_urls: dict[str, str] = {}


def strip_credentials(url: str) -> str:
    """`url` without `user:password@` and the query parameters that authorize it."""
    return _QUERY.sub(_strip_query, _USER_INFO.sub("", url))


def redact_credentials(text: str) -> str:
    """`text` with `strip_credentials` applied to each URL, or part of a URL, in it."""
    if "?" not in text and "@" not in text:
        return text
    return _WORD.sub(lambda word: strip_credentials(word[0]), text)


def redact_json(value: Any) -> Any:
    """The decoded JSON `value` with `redact_credentials` applied to every key and string."""
    match value:
        case str():
            return redact_credentials(value)
        case list():
            return list(map(redact_json, value))
        case dict():
            return {redact_json(key): redact_json(item) for key, item in value.items()}
    return value


def redact_response(text: str, url: str) -> str:
    """`text` without the values of the credentials of `url`, which a server's error response may repeat."""
    signed_parts = set(re.split("[?&]", restore_credentials(url))[1:])
    for parameter in signed_parts - set(re.split("[?&]", strip_credentials(url))):
        value = parameter.partition("=")[2]
        if len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, "***").replace(unquote(value), "***")
    return text


def register_credentials(url: str, *, is_stored: bool = False) -> str:
    """Return `url` without its credentials, and retain them in memory for `restore_credentials`.

    `is_stored` marks a URL read from an artifact. It may have expired, so it has the lowest precedence.
    """
    public_url = strip_credentials(url)
    if public_url != url:
        (_stored_urls if is_stored else _given_urls)[public_url] = url
    return public_url


def restore_credentials(url: str) -> str:
    """The URL to request for `url`: as given to this process, else as in the environment, else as stored."""
    public_url = strip_credentials(url)
    environment_urls = _parse_signed_urls(os.environ.get(SIGNED_URLS_VARIABLE, ""))
    if public_url == url and url in _given_urls:
        return _given_urls[url]
    return environment_urls.get(public_url) or _stored_urls.get(url, url)


def list_signed_urls() -> list[str]:
    """Return `restore_credentials` of each registered URL, for a worker process to register in turn."""
    return [restore_credentials(url) for url in _given_urls | _stored_urls]


@cache
def _parse_signed_urls(text: str) -> dict[str, str]:
    return {strip_credentials(url): url for url in text.split()}


def _strip_query(query: re.Match[str]) -> str:
    parameters = query[1].split("&")
    is_signed = any(map(_SIGNATURE_PARAMETER.fullmatch, parameters))
    public_parameters = []
    for parameter in parameters:
        if parameter.startswith("url="):
            public_parameters.append("url=" + _strip_nested_url(parameter.removeprefix("url=")))
        elif not _is_credential(unquote(parameter), is_signed):
            public_parameters.append(parameter)
    return "?" + "&".join(public_parameters) if public_parameters else ""


def _is_credential(parameter: str, is_signed: bool) -> bool:
    if _TOKEN_PARAMETER.fullmatch(parameter):
        return True
    # Only the name is matched, so that a value such as `a/token=b` cannot make a parameter a credential.
    name, separator, _ = parameter.partition("=")
    prefix = name + separator
    return bool(_SECRET_PARAMETER.fullmatch(prefix) or (is_signed and _SIGNING_PARAMETER.fullmatch(prefix)))


def _strip_nested_url(value: str) -> str:
    """Strip the percent-encoded URL in `/vsicurl?url=...`."""
    url = unquote(value)
    public_url = strip_credentials(url)
    return value if public_url == url else quote(public_url, safe="")
