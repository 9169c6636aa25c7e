"""What a ladder and a search try, keep and recommend, and how they spend their time."""
