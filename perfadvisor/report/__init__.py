"""Shows a result: in the terminal, as HTML and as Markdown."""
