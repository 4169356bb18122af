"""Seeing a tree, comparing two, and learning what another tool will make of one."""
