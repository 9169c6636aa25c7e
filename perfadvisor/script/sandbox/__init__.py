"""Runs a command so that it changes none of the user's files, and reaches no server.

This package works without root, and uses only the standard library of Python 3.9. Its imports are
relative because `__main__.py` is run by its path, where perfadvisor cannot be imported.
"""
