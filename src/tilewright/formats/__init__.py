"""Number formats for weights."""
