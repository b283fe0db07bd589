"""The effects of the columns that are known in advance, from which the network starts.

On a short series, training stops before gradients alone have found them.
"""

import numpy as np

from axonal.nn.host_arrays import HostArray

_BLOCKS = 5
_PENALTIES = (1.0, 0.1, 0.01, 0.001)  # Relative to the features' mean square.
_LEAST_GAIN = 0.05
_FAR = 0.99  # The quantile at which errors are clipped.


def effects(features: HostArray, errors: HostArray) -> HostArray:
    """The ridge regression `(features,)` of errors `(rows,)` on features `(rows, features)`.

    Rows are in the order of time. Each block of them is predicted from the others, which chooses
    the penalty. Where that does not clearly lower the error, the effects are zero.
    """
    none = np.zeros(features.shape[1])
    if len(errors) < 2 * _BLOCKS or not features.any():
        return none
    limit = np.quantile(np.abs(errors), _FAR)
    errors = errors.clip(-limit, limit)

    def fitted(rows: HostArray, penalty: float) -> HostArray:
        x = features[rows]
        ridge = penalty * len(x) * np.mean(features**2) * np.eye(len(none))
        return np.asarray(np.linalg.solve(x.T @ x + ridge, x.T @ errors[rows]))

    blocks = _BLOCKS * np.arange(len(errors)) // len(errors)

    def held_out_error(penalty: float) -> float:
        parts = (blocks == block for block in range(_BLOCKS))
        rests = (errors[part] - features[part] @ fitted(~part, penalty) for part in parts)
        return float(sum(np.abs(rest).sum() for rest in rests))

    error, penalty = min((held_out_error(penalty), penalty) for penalty in _PENALTIES)
    is_useful = error < (1 - _LEAST_GAIN) * np.abs(errors).sum()
    return fitted(blocks >= 0, penalty) if is_useful else none
