"""The text that a reader of an HTML page sees."""

from selectolax.lexbor import LexborHTMLParser

_UNSEEN = ["script", "style", "template", "noscript", "svg", "nav"]
_BLOCKS = "p,div,li,dt,dd,tr,br,hr,h1,h2,h3,h4,h5,h6,pre,blockquote,section,article,header,footer,figcaption,td,th"
_BREAK = "\u2029"


def html_text(html: str) -> str:
    return page_text(LexborHTMLParser(html))


def page_text(page: LexborHTMLParser) -> str:
    """Paragraphs, with an empty line between them."""
    page.strip_tags(_UNSEEN, recursive=True)
    for block in page.css(_BLOCKS):
        gap = " " if block.tag in ("td", "th") else _BREAK
        block.insert_before(gap)
        block.insert_after(gap)
    paragraphs = page.body.text().split(_BREAK) if page.body else []
    return "\n\n".join(filter(None, (" ".join(paragraph.split()) for paragraph in paragraphs)))
