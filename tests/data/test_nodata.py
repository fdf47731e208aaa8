import torch

from hsrblocks.data.nodata import fill_nan


def test_fill_nan_returns_input_without_nan():
    image = torch.rand(1, 2, 4, 4)
    assert fill_nan(image) is image


def test_fill_nan_keeps_valid_pixels_and_zeroes_empty_bands():
    image = 1 + torch.rand(1, 3, 19, 23)
    image[:, 0, 3:, 3:] = torch.nan  # wide enough to require several pyramid levels
    image[:, 1] = torch.nan
    is_valid = ~image.isnan()
    filled = fill_nan(image)
    assert torch.equal(filled[is_valid], image[is_valid])
    assert filled[:, 0].min() >= 1
    assert filled[:, 0].max() <= 2
    assert not filled[:, 1].any()


def test_fill_nan_uses_mean_of_neighbors():
    image = torch.rand(1, 1, 5, 5)
    image[..., 2, 2] = torch.nan
    torch.testing.assert_close(fill_nan(image)[0, 0, 2, 2], image[..., 1:4, 1:4].nanmean())
