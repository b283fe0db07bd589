import numpy as np
import pytest
import safetensors.numpy

from axonal import ConfigError, DataError, ShapeError, nn

RNG = np.random.default_rng(0)
SQUARE = RNG.standard_normal((3, 3))


@pytest.fixture(scope="module")
def model():
    body = nn.Block(nn.Dense(3, name="fc"), nn.BatchNorm(name="norm"), name="body")
    return nn.Model(nn.Input("x", (None, 3)) >> body >> nn.Dense(1, name="head"))


def test_pytorch_names_and_layout_with_a_report(model, tmp_path):
    tensors = {
        "net.body.fc.weight": SQUARE,
        "net.body.norm.weight": np.float32([1, 2, 3]),
        "net.body.norm.running_var": np.float32([4, 5, 6]),
        "net.pooler.weight": np.zeros(2),
    }
    safetensors.numpy.save_file(tensors, tmp_path / "theirs")
    path, start = tmp_path / "theirs", model.init(1)
    with pytest.raises(ConfigError, match=r"(?s)no tensor: .*head.kernel.*pooler.*weights="):
        nn.import_weights(path, model, rename={"net.": ""})
    weights, report = nn.import_weights(path, model, rename={"net.": ""}, weights=start)
    model.check(weights)
    np.testing.assert_array_equal(weights.params["body/fc"]["kernel"], np.float32(SQUARE.T))
    np.testing.assert_array_equal(weights.params["body/norm"]["scale"], [1, 2, 3])
    np.testing.assert_array_equal(weights.state["body/norm"]["var"], [4, 5, 6])
    assert report.matched["body/fc.kernel"].changes == ("transposed", "cast from float64")
    assert report.unused == ("net.pooler.weight",)
    assert "head.kernel" in report.missing
    np.testing.assert_array_equal(weights.params["head"]["kernel"], start.params["head"]["kernel"])
    assert "3 matched, 5 missing, 1 unused" in str(report)


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("params/body/fc/kernel", {}),
        ("body.fc.weight", {"convert": {"*.weight": np.asarray}}),
        ("w", {"rename": {"w": "body.fc.kernel"}.get}),
    ],
)
def test_a_kernel_in_our_layout_is_not_transposed(model, key, options):
    weights, _ = nn.import_weights({key: SQUARE}, model, weights=model.init(), **options)
    np.testing.assert_array_equal(weights.params["body/fc"]["kernel"], np.float32(SQUARE))


def test_tensors_that_cannot_be_right_are_refused(model):
    with pytest.raises(ShapeError, match=r"head.kernel +\(3, 1\) +head.weight +transposed \(3, 3"):
        nn.import_weights({"head.weight": SQUARE}, model)
    with pytest.raises(ConfigError, match=r"(?s)no tensor matches.*rename="):
        nn.import_weights({"other.weight": SQUARE}, model)
    with pytest.raises(ConfigError, match="both get the name"):
        nn.import_weights({"a": SQUARE, "b": SQUARE}, model, rename={"a": "b"})
    with pytest.raises(DataError, match="NaN"):
        nn.import_weights({"head.bias": np.array([np.nan])}, model)


@pytest.mark.slow
def test_an_imported_pytorch_network_gives_the_same_outputs(tmp_path):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    theirs = torch.nn.Sequential(
        torch.nn.Conv2d(4, 4, 3, groups=2),
        torch.nn.BatchNorm2d(4),
        torch.nn.ConvTranspose2d(4, 6, 2, stride=2, groups=2),
    )
    x = torch.randn(2, 4, 5, 5)
    theirs(x)
    save_file(theirs.eval().state_dict(), tmp_path / "theirs")
    model = nn.Model(
        nn.Input("x", (None, 5, 5, 4))
        >> nn.Conv(4, 3, groups=2, name="0")
        >> nn.BatchNorm(name="1")
        >> nn.ConvTranspose(6, 2, stride=2, groups=2, name="2")
    )
    weights, report = nn.import_weights(tmp_path / "theirs", model)
    assert (report.missing, report.unused) == ((), ("1.num_batches_tracked",))
    found = model.predict(weights, x.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(found, theirs(x).permute(0, 2, 3, 1).detach(), atol=1e-5)
