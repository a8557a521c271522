from copy import deepcopy

import numpy as np
import pytest
import torch
from simple_streets import simulate_street

import pointprime as pp


@pytest.fixture(scope="module")
def clouds():
    return [simulate_street(seed, 16, 200).xyz.astype(np.float32) for seed in range(2)]


@pytest.fixture
def network(clouds):
    """A U-Net in evaluation mode, with running statistics from `clouds`."""
    network = pp.SparseUNet(0.2)
    with torch.no_grad():
        for _ in range(20):
            network(pp.Batch.from_points(clouds))
    return network.eval()


def compute_features(network, *clouds):
    return network(pp.Batch.from_points(clouds)).features


def get_gradients(network):
    return [parameter.grad for parameter in network.parameters()]


def test_parameter_count_matches_the_paper():
    wider_last_layer = 27 * 32 * (64 - 16) + 2 * (64 - 16)
    parameter_count = sum(parameter.numel() for parameter in pp.SparseUNet().parameters())
    assert parameter_count == 2_688_656 + wider_last_layer


def test_features_are_permutation_equivariant(network, clouds):
    order = np.random.default_rng(0).permutation(len(clouds[0]))
    features = compute_features(network, clouds[0])
    assert features.shape == (len(order), 64)
    assert torch.equal(features[order], compute_features(network, clouds[0][order]))


def test_features_are_independent_of_other_clouds_in_the_batch(network, clouds):
    expected = torch.cat([compute_features(network, cloud) for cloud in clouds])
    assert torch.equal(compute_features(network, *clouds), expected)


def test_features_are_equal_with_gradients_disabled(network, clouds):
    expected = compute_features(network, *clouds)
    with torch.no_grad():
        actual = compute_features(network, *clouds)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_cpu_kernels_equal_reference_through_the_whole_network(network, clouds, training):
    results = []
    for module in (network, deepcopy(network).double()):
        features = compute_features(module.train(training), *clouds)
        features.square().mean().backward()
        results.append([features, *module.buffers(), *get_gradients(module)])
    for actual, expected in zip(*results):
        assert (actual - expected).norm() <= 0.02 * expected.norm()


@pytest.mark.parametrize("sizes", [(0,), (1,), (2,), (0, 1, 0), (2, 0)])
@pytest.mark.parametrize("training", [True, False])
def test_tiny_clouds_give_finite_gradients(sizes, training):
    network = pp.SparseUNet().train(training)
    features = compute_features(network, *(torch.randn(size, 3) for size in sizes))
    features.sum().backward()
    assert features.shape == (sum(sizes), 64)
    assert all(gradient.isfinite().all() for gradient in get_gradients(network))


def test_results_are_bitwise_independent_of_thread_count(clouds):
    initial_thread_count = torch.get_num_threads()
    initial_network = pp.SparseUNet(0.2)
    results = []
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        network = deepcopy(initial_network)
        features = compute_features(network, *clouds)
        features.backward(torch.ones_like(features))
        results.append([features, *get_gradients(network)])
    torch.set_num_threads(initial_thread_count)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("invalid_clouds", [[np.zeros((4, 2))], [], [np.full((1, 3), np.nan)]])
def test_invalid_batch_is_rejected(invalid_clouds):
    with pytest.raises(pp.PointprimeError):
        pp.Batch.from_points(invalid_clouds)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("backbone_class", [pp.SparseUNet, pp.PointNet2])
def test_autocast_has_no_effect_on_the_cpu(backbone_class, clouds, training):
    network = backbone_class(0.5).train(training)
    batch = pp.Batch.from_points(clouds[:1])
    expected = deepcopy(network)(batch).features
    with torch.autocast("cpu"):
        features = network(batch).features
    features.sum().backward()
    assert torch.equal(features, expected)


def test_position_within_a_voxel_matters_only_with_offsets():
    centres = (torch.randint(20, (300, 3)) + 0.5) / 4
    jittered = centres + (torch.rand(300, 3) - 0.5) / 5
    for offsets in (False, True):
        network = pp.SparseUNet(0.25, widths=(16, 16), offsets=offsets).eval()
        equal = torch.equal(compute_features(network, centres), compute_features(network, jittered))
        assert equal != offsets
