"""Reports on runs in the terminal, as Markdown, HTML and tables, and as a history. Nothing here imports torch."""
