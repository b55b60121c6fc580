"""Shows judged runs to a person: in the terminal, as Markdown, HTML and tables, and as a history. It needs no torch."""
