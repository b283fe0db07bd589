import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import axonal

EXAMPLE = Path(__file__).parents[2] / "examples" / "stocks.py"


@pytest.mark.slow
def test_the_example_leaves_out_repeated_rows_and_zero_prices(tmp_path, monkeypatch):
    (days := tmp_path / "days").mkdir()
    for i, day in enumerate(np.busday_offset("2024-01-01", np.arange(60))):
        price = 0 if i == 1 else 20 + i % 3
        (days / f"{day}.csv").write_text(f"T,{10 + i},7.5\nT,{10 + i},7.5\nNA,{price},8\n")
    monkeypatch.setattr(sys, "argv", ["stocks.py", str(days), "--quick"])
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="(?s)Left out 60 rows that repeat.*1 missing value"):
        names = runpy.run_path(str(EXAMPLE))
    forecast = axonal.Predictor.load("out/stocks.safetensors").forecast(days, quiet=True)
    assert forecast.equals(names["forecaster"].forecast())
    assert forecast["symbol"].to_pylist() == ["NA"] * 5 + ["T"] * 5
    assert [day.day for day in forecast["date"].to_pylist()] == [25, 26, 27, 28, 29] * 2
    np.testing.assert_allclose(forecast["price"], [*[21] * 5, *range(70, 75)], rtol=0.05)
