"""Each function here takes a Problem and returns an Entry, or raises Skip."""
