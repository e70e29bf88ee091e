"""The array API's functions, and indexing."""
