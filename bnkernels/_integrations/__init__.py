"""What we know of other packages, with one file for each. None of them is imported for it."""
