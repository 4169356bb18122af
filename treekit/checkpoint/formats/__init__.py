"""One module a format. Each has `read(path)`, and those that treekit writes have `prepare`.

`prepare(checkpoint)` refuses what it can't store, and returns the function that writes a path.
That function takes the entries in their order, which keeps the outputs of one rule together.
"""
