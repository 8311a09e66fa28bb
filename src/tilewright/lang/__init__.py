"""The tensor language."""
