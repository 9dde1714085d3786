"""The causes of a mismatch, one to a file, and the search that tests them."""
