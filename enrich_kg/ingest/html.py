"""The text that a reader of an HTML page sees."""

import itertools
import re

from selectolax.lexbor import LexborHTMLParser

_UNSEEN = ["script", "style", "template", "noscript", "svg", "nav"]
_BLOCKS = """p, div, h1, h2, h3, h4, h5, h6, br, hr, pre, blockquote, address, center, main, section, article, aside,
header, footer, ul, ol, li, dt, dd, table, caption, tr, td, th, figure, figcaption, details, summary, form, legend,
button, option"""
_BREAK, _SOFT_HYPHEN = "\u2029", "\xad"

# XHTML may close these at once. To an HTML parser they stay open, and swallow the rest of the page.
_SELF_CLOSED = re.compile(r"<(?:title|script|style|textarea|iframe)\b[^<>]*/>")
_DEEPEST = 10_000
_NESTING = re.compile(r"<(/?)(?:div|section|article|blockquote|ul|ol|dl|table)\b", re.IGNORECASE)


def parse(html: str | bytes) -> LexborHTMLParser:
    """Bytes are read in the encoding that they declare."""
    text = _SELF_CLOSED.sub("", html if isinstance(html, str) else html.decode("latin-1"))
    # Parsing takes time by the square of the depth, so a broken or hostile page could take an hour.
    if text.count("<") > _DEEPEST:
        steps = (-1 if closes else 1 for closes in _NESTING.findall(text))
        if max(itertools.accumulate(steps, lambda depth, step: max(depth + step, 0), initial=0)) > _DEEPEST:
            raise ValueError(f"its blocks are nested more than {_DEEPEST:,} deep")
    return LexborHTMLParser(text if isinstance(html, str) else text.encode("latin-1"), encoding=True)


def html_text(html: str) -> str:
    return page_text(parse(html))


def page_text(page: LexborHTMLParser) -> str:
    """Paragraphs, with an empty line between them."""
    page.strip_tags(_UNSEEN, recursive=True)
    for block in page.css(_BLOCKS):
        gap = " " if block.tag in ("td", "th") else _BREAK
        block.insert_before(gap)
        block.insert_after(gap)
    paragraphs = page.body.text().replace(_SOFT_HYPHEN, "").split(_BREAK) if page.body else []
    return "\n\n".join(filter(None, (" ".join(paragraph.split()) for paragraph in paragraphs)))
