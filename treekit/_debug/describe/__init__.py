"""`describe`: a picture of a tree."""
