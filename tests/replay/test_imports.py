import importlib.util

import pytest

import treekit as tk
from tests.support import require, run_code


@pytest.mark.skipif(importlib.util.find_spec("reverb") is not None, reason="reverb is installed")
@pytest.mark.parametrize("part", ["reverb", "acme"])
def test_a_missing_package_is_named_with_its_recipe(part):
    with pytest.raises(ImportError, match=f"dm-{part}.*--no-deps -r reverb-requirements.txt"):
        getattr(tk, part)


def test_tensorflow_loads_on_first_use_and_acme_asks_for_its_repairs():
    require("reverb")
    printed = run_code("""
        import sys
        import treekit as tk

        assert "tensorflow" not in sys.modules
        tk.reverb.Writer
        assert "tensorflow" in sys.modules and "acme" not in sys.modules
        try:
            tk.acme
        except ImportError as error:
            print(error)
    """)
    assert "launchpad" in printed
    assert "acme_repairs.py" in printed
