"""The code that runs in every measured process.

It needs only the standard library, pluggy and torch.
"""
