"""Cut a text into chunks, at paragraphs or sentences where it can."""

from semantic_text_splitter import TextSplitter

# The splitter's time grows with the square of a text that has no breaks, so it is given a block at a time.
_BLOCK_CHARS = 50_000


def split(text: str, chunk_chars: int) -> list[str]:
    splitter, chunks, start = TextSplitter(chunk_chars), list[str](), 0
    while start < len(text):
        end = start + _BLOCK_CHARS
        if end < len(text):
            breaks = (text.rfind(gap, start + _BLOCK_CHARS // 2, end) for gap in ("\n\n", "\n", " "))
            end = next((place for place in breaks if place > 0), end)
        chunks += splitter.chunks(text[start:end])
        start = end
    return chunks
