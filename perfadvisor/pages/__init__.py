"""A result as one page to share, in HTML or Markdown."""
