import numpy as np
import pytest
import torch
from dense_pointnet2 import DensePointNet2

import pointprime as pp
from pointprime.ops import reference


def sample_with_reference(cloud, count):
    cloud_starts = torch.tensor([0, len(cloud)])
    return reference.sample_farthest_points(torch.from_numpy(cloud), cloud_starts, count)[0]


def randomise_norms(network):
    for name, tensor in network.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif ".norms." in name:
            tensor.normal_(0.5 if name.endswith("weight") else 0, 0.4)


@pytest.mark.parametrize("dtype, max_error", [(torch.float64, 1e-5), (torch.float32, 2e-2)])
@pytest.mark.parametrize("training", [True, False])
def test_outputs_gradients_and_statistics_equal_dense_form(training, dtype, max_error):
    """In float32, rounding can change the argmax of a near tie, and so a few gradients."""
    xyz = (torch.rand(2, 3000, 3) ** 2 * torch.tensor([5, 4, 0.5]) * 1024).round().to(dtype) / 1024
    inputs = torch.randn(2, 3000, 1).to(dtype)
    network = pp.PointNet2(inputs=1)
    randomise_norms(network)
    dense = DensePointNet2(network, sample_with_reference).to(dtype).train(training)
    network.to(dtype).train(training)

    actual = network(pp.Batch.from_points(list(xyz), list(inputs))).features
    expected = dense(xyz, inputs).flatten(0, 1)
    output_gradient = torch.randn_like(actual)
    actual.backward(output_gradient)
    expected.backward(output_gradient)

    assert (actual - expected).norm() < 1e-4 * expected.norm()
    for mlp, dense_mlp in zip([*network.levels, *network.ups], [*dense.levels, *dense.ups]):
        layers = zip(mlp.weights, mlp.norms, dense_mlp[::3], dense_mlp[1::3])
        for weight, norm, conv, batch_norm in layers:
            torch.testing.assert_close(
                list(norm.buffers()), list(batch_norm.buffers())[:2], atol=1e-4, rtol=1e-4
            )
            for gradient, expected_gradient in [
                (weight.grad.T.flatten(), conv.weight.grad.flatten()),
                (norm.weight.grad, batch_norm.weight.grad),
                (norm.bias.grad, batch_norm.bias.grad),
            ]:
                assert (gradient - expected_gradient).norm() < max_error * expected_gradient.norm()


def test_features_are_independent_of_translation_and_of_other_clouds():
    clouds = [np.random.default_rng(size).integers(0, 256, (size, 3)) / 64 for size in (3000, 1500)]
    network = pp.PointNet2().eval()
    batched = network(pp.Batch.from_points(clouds))
    with torch.no_grad():
        translated = network(pp.Batch.from_points([clouds[1] + 5e6]))
    assert batched.features.shape == (2048, 256)
    torch.testing.assert_close(translated.xyz - 5e6, batched.xyz[1024:])
    torch.testing.assert_close(translated.features, batched.features[1024:])


@pytest.mark.parametrize("sizes", [(0,), (1,), (2, 0, 700)])
def test_tiny_clouds_are_segmented(sizes):
    segmenter = pp.Segmenter(pp.PointNet2(sample=500), 3)
    labels = [torch.randint(3, (size,)) for size in sizes]
    batch = pp.Batch.from_points([torch.randn(size, 3) for size in sizes], labels=labels)
    sum(segmenter(batch).values()).backward()
    gradients = [parameter.grad for parameter in segmenter.parameters()]
    assert all(gradient is None or gradient.isfinite().all() for gradient in gradients)
    assert len(segmenter.eval().average_votes(batch)) == sum(sizes)
