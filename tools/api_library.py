"""The library's public items, a line each, by their paths under `overdub`.

They are read from rustdoc's pages. Its JSON would be easier, but needs a nightly compiler, and
leaves out what a facade re-exports from other crates.
"""

import html
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

MEMBER = re.compile(
    r'<section id="[^"]*" class="(?P<kind>[^"]*)">'
    r'.*?<h[34] class="code-header">(?P<code>.*?)</h[34]>'
    r'|<span id="(?P<field>[^"]*)" class="(?:structfield )?section-header">'
    r".*?<code>(?P<type>.*?)</code>",
    re.DOTALL,
)
# Callers can't rely on these.
UNPROMISED = re.compile(r" !\w+ for | (Freeze|UnsafeUnpin|StructuralPartialEq|TrivialClone) for ")
AUTOMATIC = re.compile(r"^impl(<.*?>)? (Send|Sync|Unpin|UnwindSafe|RefUnwindSafe) for ")


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>", "", markup).replace("<div", " <div")
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).replace("ⓘ", "").split())
    return re.sub(r"\( ", "(", re.sub(r",( (?=[)])|$|(?= [{}]))", "", text))


def without_parameter_names(signature: str) -> str:
    """Renaming one breaks nobody."""
    return re.sub(r"(\(|, )[a-z_][a-z0-9_]*: ", r"\1", signature)


def item(path: str, kind: str, page: str) -> Iterator[str]:
    found = re.search(r'<pre class="rust item-decl"><code>(.*?)</code></pre>', page, re.DOTALL)
    assert found, f"rustdoc's page on {path} has changed its form"
    declaration = plain(found[1])
    head = re.split(r" ?\{", declaration)[0]
    if kind == "fn":
        yield f"{path}: {without_parameter_names(declaration)}"
    elif kind == "trait":
        # One more would break every implementor.
        required = sorted(re.findall(r'<section id="tymethod\.(\w+)"', page))
        yield f"{path}: {head}, which requires {', '.join(required) or 'nothing'}"
    elif kind in ("macro", "derive", "attr"):
        yield f"{path}: {head}"
    else:
        # One more field or variant breaks users, unless they were told to expect it.
        is_open = "non_exhaustive" in head or "private fields" in declaration
        yield f"{path}: {head if is_open else declaration}"

    if kind == "type":
        return
    # What follows from `Deref`, or from other crates' impls, isn't ours.
    page = re.sub(
        r'id="deref-methods.*?(?=<h2 id="trait-implementations")', "", page, flags=re.DOTALL
    )
    automatic = []
    for member in MEMBER.finditer(page.split('id="blanket-implementations"')[0]):
        code = plain(member["code"] or member["type"])
        if member["field"]:
            variant = re.match(r"variant\.(\w+)", member["field"])
            yield f"{path}{f'::{variant[1]}' if variant else ''}: field {code}"
        elif (
            "trait-impl" in member["kind"]
            and not code.startswith("type ")
            or UNPROMISED.search(code)
        ):
            continue
        elif trait := AUTOMATIC.match(code):
            automatic += [trait[2]] if trait[2] in ("Send", "Sync") else []
        elif member["kind"] != "impl" or " for " in code:
            yield f"{path}: {without_parameter_names(code)}"
    yield from (f"{path}: is {trait}" for trait in automatic)


def features(crate: Path) -> list[str]:
    return [*tomllib.loads((crate / "Cargo.toml").read_text())["features"]]


def lines(docs: Path, crate: Path) -> set[str]:
    found = {f"feature {name}" for name in features(crate)}
    for file in docs.rglob("*.html"):
        page, module = file.read_text(), "::".join(file.parent.relative_to(docs.parent).parts)
        kind, _, name = file.stem.partition(".")
        if 'http-equiv="refresh"' in page:
            continue
        if kind == "index":
            found |= {f"{module}::{own}: use" for own in re.findall(r'id="reexport\.(\w+)"', page)}
        elif name:
            found.update(item(f"{module}::{name}", kind, page))
    return found
