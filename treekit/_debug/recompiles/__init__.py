"""`explain_recompiles`: why JAX compiled a function again."""

from treekit._debug.recompiles.explain import explain_recompiles
from treekit._debug.recompiles.history import RecompileWarning

__all__ = ["RecompileWarning", "explain_recompiles"]
