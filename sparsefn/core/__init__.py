"""The protocol and what it stands on: trees, selectors, layouts, formats and the tap."""
