"""For plugin authors: the templates of `new-plugin`, and the contract test."""
