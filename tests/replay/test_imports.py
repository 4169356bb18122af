import importlib.util

import pytest

import treekit as tk
from tests.support import require, run_code


@pytest.mark.skipif(importlib.util.find_spec("reverb") is not None, reason="reverb is installed")
def test_a_missing_package_is_named_with_its_recipe():
    require("cramjam")
    with pytest.raises(ImportError, match=r"dm-acme.*--no-deps -r reverb-requirements\.txt"):
        tk.acme  # noqa: B018
    with pytest.raises(ImportError, match=r"Unlike treekit\.reverb\.Table.*tensorflow"):
        tk.reverb.signature(tk.Codec(0))
    with pytest.raises(tk.TreeError, match=r"(?s)can't import dm-reverb.*Pass python="):
        tk.reverb.Server([tk.reverb.Table("table", tk.Codec(0), 1)])


def test_the_clients_packages_are_named():
    printed = run_code("""
        import sys
        import treekit as tk

        sys.modules["cramjam"] = None
        try:
            tk.reverb
        except ImportError as error:
            print(error)
    """)
    assert "pip install grpcio protobuf cramjam" in printed


def test_only_acme_loads_tensorflow_and_it_asks_for_its_repairs():
    require("reverb")
    printed = run_code("""
        import sys
        import treekit as tk

        tk.reverb.Writer
        assert not {"tensorflow", "reverb", "acme"} & set(sys.modules)
        try:
            tk.acme
        except ImportError as error:
            print(error)
    """)
    assert "launchpad" in printed
    assert "acme_repairs.py" in printed
