import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "stocks.py"


def test_the_example_leaves_out_repeated_rows_and_zero_prices(tmp_path, monkeypatch, capsys):
    for i, day in enumerate(np.datetime64("2024-01-01") + np.arange(42)):
        price = 0 if i == 40 else 20 + i % 3
        (tmp_path / f"{day}.csv").write_text(f"T,{10 + i},7.5\nT,{10 + i},7.5\nNA,{price},8\n")
    monkeypatch.setattr(sys, "argv", ["stocks.py", str(tmp_path), "--quick"])
    # Two windows reach the price of 0.
    with pytest.warns(UserWarning, match="Left out 2 windows"):
        names = runpy.run_path(str(EXAMPLE))
    assert "84 prices, after removing 42 repeated rows" in capsys.readouterr().out
    assert len(names["past"]) + len(names["future"]) == 20
    assert np.isfinite(names["run"].history["val_loss"]).all()
