"""What changes how a function's ops run: capture, lazy construction and recomputing."""
