"""Tests of the truncated eigendecomposition against NumPy's singular value decomposition."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hsrblocks.networks.subspace.pca import compute_leading_eigenvectors


@given(
    sample_count=st.integers(1, 300),
    band_count=st.sampled_from([1, 5, 24, 33, 103, 425]),
    noise_std=st.sampled_from([0, 1e-3]),
)
def test_leading_eigenvectors_match_svd_for_decaying_spectrum(sample_count, band_count, noise_std):
    abundances = torch.randn(2, sample_count, 20) * 0.6 ** torch.arange(20.0)
    x = abundances @ torch.randn(2, 20, band_count) + noise_std * torch.randn(2, sample_count, band_count)
    _, singular_values, right_vectors = np.linalg.svd(x.double().numpy(), full_matrices=False)
    rank = min(sample_count, band_count, 8)

    eigenvalues, eigenvectors = compute_leading_eigenvectors(x, 8)

    eigenvalues = eigenvalues.double().numpy()
    expected_eigenvalues = singular_values[:, :rank] ** 2 / sample_count
    np.testing.assert_allclose(eigenvalues[:, 0, :rank], expected_eigenvalues, rtol=1e-4, atol=1e-6 * eigenvalues.max())
    # Projections are compared because they do not depend on the eigenvectors' signs.
    actual_basis = eigenvectors.double().numpy()
    expected_basis = right_vectors[:, :rank].swapaxes(1, 2)
    actual = x.numpy() @ actual_basis @ actual_basis.swapaxes(1, 2)
    expected = x.numpy() @ expected_basis @ expected_basis.swapaxes(1, 2)
    assert np.abs(actual - expected).max() < 1e-3 * x.abs().max()


@pytest.mark.parametrize("sample_index", [0, 1, 511, 1023])
def test_leading_eigenvectors_find_single_nonzero_value(sample_index):
    x = torch.zeros(1, 1024, 200)
    x[0, sample_index, 150] = 32
    eigenvalues, eigenvectors = compute_leading_eigenvectors(x, 8)
    torch.testing.assert_close(eigenvalues[0, 0], torch.eye(8)[0])
    torch.testing.assert_close(eigenvectors[0, :, 0].abs(), torch.eye(200)[150])
