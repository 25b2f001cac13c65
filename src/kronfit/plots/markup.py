"""HTML that needs no other file. All text goes through `tag`, which escapes it."""

import base64
import html
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.figure import Figure

from kronfit import __version__

_DPI = 130
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; } h2 { font-size: 1.25rem; margin-top: 2.2rem; }
h2 { border-bottom: 1px solid #ccc; } h3 { font-size: 1.05rem; margin-bottom: .3rem; }
pre { font-size: .82rem; background: #f5f5f5; padding: .7rem; overflow-x: auto; }
code { display: block; background: #f5f5f5; padding: .7rem; overflow-wrap: anywhere; }
.table { overflow-x: auto; margin: .8rem 0; }
table { border-collapse: collapse; font-size: .92rem; }
th, td { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #e4e4e4; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.warning { background: #fff1e6; border-left: 4px solid #d55e00; padding: .5rem .8rem; }
figure { margin: 1.5rem 0; break-inside: avoid; } img { max-width: 100%; height: auto; }
figcaption, footer { color: #555; font-size: .88rem; } footer { margin-top: 3rem; }
"""


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, *children: str, **attributes: str) -> Markup:
    inside = "".join(c if isinstance(c, Markup) else html.escape(c) for c in children)
    extras = "".join(f' {k.rstrip("_")}="{html.escape(v)}"' for k, v in attributes.items())
    return Markup(f"<{name}{extras}>" + ("" if name == "img" else f"{inside}</{name}>"))


def document(heading: str, body: Iterable[Markup]) -> str:
    content = [tag("h1", heading), *body, tag("footer", f"Made by kronfit {__version__}.")]
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">",
            tag("title", heading),
            f"<style>{_STYLE}</style>\n</head>\n<body>",
            *content,
            "</body>\n</html>\n",
        ]
    )


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markup:
    def cell(name: str, value: Any, like: Any) -> Markup:
        if not isinstance(like, float | int):
            return tag(name, str(value))
        text = value if name == "th" else "" if math.isnan(value) else f"{value:.5g}"
        return tag(name, text, class_="number")

    body = list(rows)
    likes = body[0] if body else header
    lines = [tag("tr", *(cell("th", *pair) for pair in zip(header, likes, strict=True)))]
    lines += [tag("tr", *(cell("td", value, value) for value in row)) for row in body]
    return tag("div", tag("table", *lines), class_="table")


def picture(figure: Figure, caption: str) -> Markup:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=_DPI, metadata={"Software": None})
    source = "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
    width = f"{95 * figure.get_figwidth():.0f}"
    image = tag("img", src=source, alt=figure.get_suptitle(), width=width)
    return tag("figure", image, tag("figcaption", caption))
