"""Tools for plugin authors: the templates for `new-plugin`, and the contract test."""
