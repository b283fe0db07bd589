import numpy as np
import optax
import pytest

import axonal
from axonal import data, nn, train


@pytest.fixture(scope="session")
def homes():
    """Columns of numbers and text, in which the label follows the area and the city."""
    random = np.random.default_rng(0)
    area, city = random.uniform(30, 130, 120).round(1), random.choice(["Oslo", "Bern", "NA"], 120)
    size = np.array(["small", "mid", "large"])[np.digitize(area + 20 * (city == "Oslo"), [70, 105])]
    rooms = random.integers(1, 6, 120)
    return {"area": area, "rooms": rooms, "city": city.tolist(), "size": size.tolist()}


@pytest.fixture(scope="session")
def classifier(homes):
    table = data.from_table(homes, target="size")
    model = nn.Model(axonal.features(table) >> nn.Dense(3))
    trainer = train.Trainer(model, "cross_entropy", optax.adam(0.1))
    return trainer.fit(table.batch(120), 60, progress=False).predictor()


@pytest.fixture(scope="session")
def untrained():
    """Gives the predictor of a graph whose weights stay as they start."""

    def predictor(outputs, loss, dataset, precision="float32"):
        trainer = train.Trainer(nn.Model(outputs, precision), loss, optax.sgd(0.0))
        return trainer.fit(dataset.batch(len(dataset)), 1, progress=False).predictor()

    return predictor
