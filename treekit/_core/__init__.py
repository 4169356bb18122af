"""How trees open and close. Every other part of treekit builds on this one."""
