"""What a masked position holds changes no gradient."""

import jax
import numpy as np
import optax

from axonal import data, nn, train


def test_nan_and_huge_padding_train_as_zeros_do():
    real = nn.Input("real", (None, "time"), bool)
    x = nn.Input("x", (None, "time", 4), mask=real) >> nn.TransformerBlock(2, 4)
    model = nn.Model(x >> nn.GlobalAveragePool() >> nn.Dense(1))
    trainer = train.Trainer(model, "mse", optax.sgd(0.1))
    values, mask = np.random.default_rng(0).normal(size=(2, 3, 4)), np.tri(2, 3, dtype=bool)

    def trained(padding):
        inputs = {"x": np.where(mask[..., None], values, padding), "real": mask}
        return trainer.fit(data.from_arrays(inputs, np.ones(2)).batch(2), progress=False).weights

    expected = trained(0.0)
    for padding in (np.nan, 3e38):
        jax.tree.map(np.testing.assert_array_equal, trained(padding), expected)
