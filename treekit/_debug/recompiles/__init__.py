"""`explain_recompiles`: why JAX compiled a function again."""

from treekit._debug.recompiles.calls import RecompileWarning
from treekit._debug.recompiles.explain import explain_recompiles

__all__ = ["RecompileWarning", "explain_recompiles"]
