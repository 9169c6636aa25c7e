"""What runs in every measured process. Needs only the standard library, pluggy and torch."""
