"""Runs a command so that it changes none of the user's files, and reaches no server.

It needs no root, and only the standard library of Python 3.9. Its imports are relative, since
`__main__.py` is run by its path, where perfadvisor cannot be imported.
"""
