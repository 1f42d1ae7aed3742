"""torch_scatter 2.1."""

from surefoot.compat._stand_ins import Package

_MODULES = ("", ".composite", ".utils")
PACKAGES = [
    Package(
        "torch_scatter",
        {f"torch_scatter{name}": "_torch_scatter.functions" for name in _MODULES},
        "install torch_scatter",
        # On finding it, torch_geometric 2.3 and later gives a tie's gradient to one row.
        hidden_from=("torch_geometric.typing",),
    )
]
