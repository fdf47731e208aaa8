import h5py
import numpy as np
import pytest
import rasterio
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter, zoom

from hsrblocks.data.scenes import find_cubes
from hsrblocks.data.splits import ReadOptions, SplitOptions
from hsrblocks.errors import InputError


def make_coordinate_bands(height, width):
    """Return two bands (2, H, W) that contain the row and the column index of each pixel."""
    return np.indices((height, width), np.uint16)


def save_coordinate_cube(directory, name, height=40, width=32):
    path = directory / f"{name}.npy"
    np.save(path, make_coordinate_bands(height, width).transpose(1, 2, 0))
    return path


def make_textured_cube(seed, height=64, width=48):
    noise = np.random.default_rng(seed).random((height, width, 3))
    return gaussian_filter(noise, (1.5, 1.5, 0)).astype(np.float32)


def read_bounds(crops):
    """Return (top, left, bottom, right) of each crop from its first and last band, and check them against `region`."""
    bounds = []
    for crop in crops:
        top, left = crop.values[0, 0, [0, -1]]
        bottom, right = crop.values[-1, -1, [0, -1]] + 1
        assert crop.region == (top, left, bottom - top, right - left)
        bounds.append((top, left, bottom, right))
    return bounds


def test_split_matches_paper_for_pavia_university(tmp_path):
    cube = np.zeros((610, 340, 103), np.uint16)
    cube[..., 0], cube[..., -1] = make_coordinate_bands(610, 340)
    scipy.io.savemat(tmp_path / "PaviaU.mat", {"paviaU": cube})
    scipy.io.savemat(tmp_path / "PaviaU_gt.mat", {"paviaU_gt": cube[..., 0]})
    for options, path in ((SplitOptions(scene="paviau"), tmp_path), (SplitOptions(), tmp_path / "PaviaU.mat")):
        crops = options.split([path], 4)
        assert read_bounds(crops["test"]) == [(0, 0, 340, 340)]
        assert read_bounds(crops["training"]) == [(340, 0, 610, 304)]
        assert read_bounds(crops["validation"]) == [(340, 304, 610, 340)]


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_split_matches_paper_for_houston(tmp_path):
    profile = {"width": 1905, "height": 349, "count": 144, "dtype": "uint16", "interleave": "band", "sparse_ok": True}
    (tmp_path / "2013_DFTC").mkdir()
    with rasterio.open(tmp_path / "2013_DFTC" / "2013_IEEE_GRSS_DF_Contest_CASI.tif", "w", **profile) as dataset:
        dataset.write(make_coordinate_bands(349, 1905), [1, 144])
    crops = SplitOptions(scene="houston", band_step=143).split([tmp_path], 8)
    assert read_bounds(crops["test"]) == [(0, 0, 349, 349)]
    assert read_bounds(crops["training"]) == [(0, 349, 349, 1745)]
    assert read_bounds(crops["validation"]) == [(0, 1745, 349, 1905)]


def test_split_matches_paper_for_chikusei(tmp_path):
    with h5py.File(tmp_path / "HyperspecVNIR_Chikusei_20140729.mat", "w", userblock_size=512) as file:
        cube = file.create_dataset("chikusei", (128, 2335, 2517), np.uint16, chunks=(1, 467, 839))  # reversed axes
        cube[0], cube[127] = make_coordinate_bands(2517, 2335).transpose(0, 2, 1)
    crops = SplitOptions(scene="chikusei", band_step=127).split([tmp_path], 4)
    assert read_bounds(crops["training"]) == [(0, 0, 1000, 1800)]
    assert read_bounds(crops["validation"]) == [(0, 1800, 1000, 2000)]
    assert read_bounds(crops["test"]) == [(y, x, y + 680, x + 680) for y in (1000, 1680) for x in (0, 680, 1360)]


@pytest.mark.parametrize(("scene", "publisher"), [("paviau", "ehu.eus"), ("chikusei", "yokoya"), ("houston", "GRSS")])
def test_split_names_publisher_of_missing_or_wrong_scene(tmp_path, scene, publisher):
    other_path = save_coordinate_cube(tmp_path, "other")
    with pytest.raises(InputError, match=f"not found.*{publisher}"):
        SplitOptions(scene=scene).split([tmp_path], 4)
    with pytest.raises(InputError, match=f"expected shape.*{publisher}"):
        SplitOptions(scene=scene).split([other_path], 4)


@given(height=st.integers(56, 120), width=st.integers(56, 120), scale=st.sampled_from([2, 3, 4, 8]))
def test_split_assigns_each_pixel_exactly_once(tmp_path_factory, height, width, scale):
    path = save_coordinate_cube(tmp_path_factory.mktemp("cube"), "cube", height, width)
    crops = SplitOptions().split([path], scale)
    use_counts = np.zeros((height, width), int)
    for (crop,) in crops.values():
        np.add.at(use_counts, tuple(crop.values.astype(int).transpose(2, 0, 1)), 1)
    assert (use_counts == 1).all()
    assert crops["test"][0].values.size >= 0.2 * 2 * height * width


def test_split_counts_only_valid_pixels_in_test_fraction(tmp_path):
    cube = np.random.default_rng(0).random((100, 30, 2))
    cube[60:] = np.nan
    np.save(tmp_path / "cube", cube)
    (test_crop,) = SplitOptions().split([tmp_path], 4)["test"]
    assert np.isfinite(test_crop.values[..., 0]).sum() == 12 * 30


def test_split_holds_out_whole_files_if_many_or_named(tmp_path):
    def get_scene_names(**options):
        crops_by_split = SplitOptions(**options).split([tmp_path], 4)
        return {split: "".join(crop.scene for crop in crops) for split, crops in crops_by_split.items()}

    for name in "abcdefghij":
        np.save(tmp_path / name, make_textured_cube(ord(name)))
    assert get_scene_names() == {"training": "abcdefg", "validation": "h", "test": "ij"}
    assert get_scene_names(test=0) == {"training": "abcdefghi", "validation": "j", "test": ""}
    assert get_scene_names(files=["b", "c.npy"], test_files=["a"]) == {
        "training": "bc",
        "validation": "bc",
        "test": "a",
    }
    with pytest.raises(InputError, match=r"a\.npy is in more than one"):
        get_scene_names(files=["a"], test_files=["a"])
    with pytest.raises(InputError, match=r"data\.test_files: unknown cube 'aa'"):
        get_scene_names(test_files=["aa"])


def test_split_rejects_small_cube(tmp_path):
    with pytest.raises(InputError, match=r"small\.npy: 12 x 12 pixels are too few"):
        SplitOptions().split([save_coordinate_cube(tmp_path, "small", 12, 12)], 4)


def test_split_rejects_different_band_counts(tmp_path):
    np.save(tmp_path / "three", np.ones((40, 40, 3)))
    with pytest.raises(InputError, match=r"two\.npy has 2, three\.npy has 3"):
        SplitOptions().split([save_coordinate_cube(tmp_path, "two"), tmp_path / "three.npy"], 4)


def test_find_cubes_distinguishes_cube_directories_from_band_directories(tmp_path):
    band_directory = tmp_path / "set" / "balloons"
    band_directory.mkdir(parents=True)
    for band_index in range(2):
        Image.new("L", (8, 8)).save(band_directory / f"band_{band_index}.png")
    cube_path = save_coordinate_cube(tmp_path, "cube")
    (tmp_path / "notes.txt").touch()
    (tmp_path / "._cube.npy").touch()
    assert find_cubes([tmp_path, cube_path]) == [cube_path]
    assert find_cubes([tmp_path / "set"]) == find_cubes([band_directory]) == [band_directory]


@pytest.mark.parametrize(("nodata", "expected_count"), [(None, 0), (7, 32 + 40), (np.nan, 0)])
def test_read_replaces_nodata_value_with_nan(tmp_path, nodata, expected_count):
    options = ReadOptions(nodata=nodata)
    (crop,) = options.read(save_coordinate_cube(tmp_path, "cube"))
    assert np.isnan(crop.values).sum() == expected_count
    assert ReadOptions(**options.model_dump(mode="json")) == options


@pytest.mark.parametrize(
    "make_copy",
    [
        lambda cube: cube,
        lambda cube: (cube * 10000).astype(np.int16),
        lambda cube: cube[::-1],
        np.rot90,
        lambda cube: cube.reshape(16, 4, 12, 4, 3).mean((1, 3)),
        lambda cube: cube[::2, ::2],
        lambda cube: zoom(cube, (1.5, 1.5, 1)),
    ],
    ids=["identical", "quantized", "flipped", "rotated", "averaged", "decimated", "upsampled"],
)
def test_split_rejects_copy_of_training_cube_in_test_files(tmp_path, make_copy):
    np.save(tmp_path / "first", make_textured_cube(0))
    np.save(tmp_path / "second", make_copy(make_textured_cube(0)))
    with pytest.raises(InputError, match=r"first\.npy and .*second\.npy are copies"):
        SplitOptions(test_files=["second"], band_axis=2).split([tmp_path], 4)
    assert SplitOptions(test_files=["second"], band_axis=2, allow_duplicates=True).split([tmp_path], 4)["test"]


def test_split_rejects_paired_directories(tmp_path):
    for directory, step in (("HR", 1), ("LR", 4)):
        (tmp_path / directory).mkdir()
        for seed in range(4):
            np.save(tmp_path / directory / f"{seed}_{directory}", make_textured_cube(seed)[::step, ::step])
    with pytest.raises(InputError, match=r"HR\.npy and .*LR\.npy are copies"):
        SplitOptions(band_axis=2).split([tmp_path], 4)


def test_split_accepts_distinct_scenes_with_same_name_and_copies_within_one_split(tmp_path):
    for name, seed in {"a/scene": 0, "a/copy": 0, "b/scene": 1, "b/validation": 2, "b/test": 3}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, make_textured_cube(seed))
    crops = SplitOptions(validation_files=["validation"], test_files=["test"]).split([tmp_path], 4)
    assert len(crops["training"]) == 3


@pytest.mark.parametrize("flip_step", [1, -1])
def test_split_rejects_tile_that_overlaps_test_region_of_another(tmp_path, flip_step):
    scene = make_textured_cube(0, 128)
    np.save(tmp_path / "top", scene[:64])
    np.save(tmp_path / "bottom", scene[64:, ::flip_step])
    SplitOptions().split([tmp_path], 4)
    np.save(tmp_path / "bottom", scene[54:, ::flip_step])
    with pytest.raises(InputError, match=r"test region of .*top\.npy has pixels in common with .*bottom\.npy"):
        SplitOptions().split([tmp_path], 4)


@pytest.mark.parametrize(("nodata", "expected_count"), [(None, 5 * 48 * 3), (np.nan, 0)])
def test_read_detects_undeclared_fill_value_unless_nodata_is_set(tmp_path, nodata, expected_count):
    cube = make_textured_cube(0)
    cube[:5] = -9999
    np.save(tmp_path / "cube", cube)
    (crop,) = ReadOptions(nodata=nodata).read(tmp_path / "cube.npy")
    assert np.isnan(crop.values).sum() == expected_count
