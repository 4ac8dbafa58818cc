"""How files are named in reports: without passwords, signatures or the home folder."""

import os
import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote

Location = str | Path

_HIDDEN = "***"
# Most patterns are compiled on first use, as few runs need them and each takes half a millisecond.
_SCHEME = r"[A-Za-z][\w+.-]+://"
# A password may hold a slash, but a port before a path is no password. A name with no password
# may be a token, except in the stores that put a container there.
_CREDENTIALS = (
    r"(?<=://)(?:[^/?\s:]*:(?!\d+/)[^?\s@]*(?:@[^/?\s]*)?"
    r"|(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)(?<!oci://)[^/?\s]+)(?=@)"
)
_RANK_IN_PATH = re.compile(r"#rank=(\d{1,9})$")
_SHOWN_QUERY = r"\*\*\*( \(\d+\))?"
_QUERY = r"(://[^\s?]*\?)(?!\*\*\*)((?:[^\s'\"]|'(?=[\w&=%]))*[^\s'\").,:;])"
# What follows a name such as `password=` or `Bearer`, but for the stand-ins that recording leaves.
_LABELLED_SECRET = (
    r"(?i)((?:passw(?:or)?d|pwd|secret|token|(?:api|access|account|private)[ _-]?key|signature"
    r"|credentials?)['\"]?(?:\s*[=:]\s*| (?=['\"]))|--(?:password|token|api-key) |\bBearer "
    r"|Authorization['\"]?: ['\"]?Basic )(?![$…\s])(?:'[^']*'?|\"[^\"]*\"?|[^\s,;&)]+)"
)
# Keys with a well-known prefix, and any long run of letters with digits scattered among them.
_KEY = (
    r"\b(?:(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|ASIA)[\w-]{16,}"
    r"|eyJ[\w-]+\.[\w.-]+|(?=(?:[A-Za-z]*\d){5})[A-Za-z\d]{32,})"
)


def is_url(path: Location) -> bool:
    return bool(re.match(_SCHEME, str(path)))


def rank_path(file: str, rank: int) -> str:
    """The name of one rank of a merged file."""
    return f"{file}#rank={rank}"


def file_and_rank(path: str) -> tuple[str, int | None]:
    """The inverse of `rank_path`. Any other path comes back with no rank."""
    found = _RANK_IN_PATH.search(path)
    return (path[: found.start()], int(found[1])) if found else (path, None)


def common_folder(paths: list[str]) -> str:
    """The innermost folder above all the paths, which may be URLs. Empty if there is none."""
    shared = os.path.commonprefix(paths)  # noqa: RUF071
    return shared.rpartition("/")[0] or ("/" if shared.startswith("/") else "")


def displayable(path: Location) -> str:
    """A file's name as reports give it. The name may be any bytes, but JSON holds only Unicode."""
    name, rank = file_and_rank(os.fsencode(path).decode(errors="backslashreplace"))
    if is_url(name):  # Here, unlike in a sentence, a space does not end the URL.
        address, mark, query = name.partition("?")
        hidden = re.sub(_CREDENTIALS, _HIDDEN, address.replace(" ", "\0")).replace("\0", " ")
        name = hidden + mark + (query if not mark or re.fullmatch(_SHOWN_QUERY, query) else _HIDDEN)
    name = without_secrets(name)
    return name if rank is None else rank_path(name, rank)


def without_secrets(text: str) -> str:
    """Any text, less the credentials and queries of its URLs, and with `~` for the home folder."""
    if "://" in text:
        text = re.sub(_QUERY, rf"\1{_HIDDEN}", re.sub(_CREDENTIALS, _HIDDEN, text))
    return without_home(text)


def each_without_secrets(texts: list[str]) -> list[str]:
    """Quick for many names, of which few hold a path or a URL."""
    return [without_secrets(text) if "/" in text or "\\" in text else text for text in texts]


def without_keys(message: str) -> str:
    """A stored message, less all that looks like a secret. Older runs kept an error's own words."""
    message = re.sub(_LABELLED_SECRET, rf"\1{_HIDDEN}", without_secrets(message))
    return re.sub(_KEY, _HIDDEN, message)


def without_home(text: str) -> str:
    if "/" not in text and "\\" not in text:
        return text
    home = _home_pattern(os.environ.get("HOME"))
    return home.sub("~", text) if home else text


@cache
def _home_pattern(variable: str | None) -> re.Pattern[str] | None:
    """`variable` only keeps the cache true."""
    try:
        homes = {Path.home(), Path.home().resolve()}
    except RuntimeError:  # A container may run under an id that has no home.
        return None
    spellings = {text for home in homes if home.name for text in (str(home), home.as_posix())}
    if not spellings:
        return None
    any_home = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return re.compile(rf"(?:(?<![\w./~-])|(?<=file://))(?:{any_home})(?![\w-]|\.\w)")


def without_secrets_of(url: Location, text: str) -> str:
    """A library's message about a URL, which may quote any part of it."""
    if is_url(url):
        address, _, query = str(url).partition("?")
        credentials = found[0] if (found := re.search(_CREDENTIALS, address)) else ""
        for secret in (query, credentials, credentials.rpartition(":")[2]):
            for spelling in filter(None, (secret, unquote(secret))):
                text = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", _HIDDEN, text)
    return without_secrets(text)
