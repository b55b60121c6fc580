"""Reads Markdown as GitHub renders it."""

import html
import re

import cmarkgfm
from cmarkgfm.cmark import Options


def html_of(markdown):
    return cmarkgfm.github_flavored_markdown_to_html(markdown, options=Options.CMARK_OPT_UNSAFE)


def text_of(page):
    return html.unescape(re.sub("<[^>]*>", "", page))


def lines_in_view(markdown):
    """The lines that show before anything is unfolded. A table's row is one."""
    page = re.sub("(?<=</summary>).*", "", html_of(markdown), flags=re.DOTALL)
    page = re.sub("<tr>.*?</tr>", lambda row: row[0].replace("\n", " "), page, flags=re.DOTALL)
    return [line.strip() for line in text_of(page).splitlines() if line.strip()]


def outside_code(markdown):
    """The HTML in which GitHub would go on to find mentions, references, emoji and formulas."""
    return re.sub("<pre.*?</pre>|<code>.*?</code>", "", html_of(markdown), flags=re.DOTALL)
