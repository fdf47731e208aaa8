import os
import time

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from PIL import Image
from rasterio.enums import ColorInterp

from hsrblocks import Cube, read_cube, super_resolve, write_cube
from hsrblocks.data import writing
from hsrblocks.data.formats import geotiff
from hsrblocks.errors import InputError
from tests.cubes import UTM, FunctionNetwork, make_cube_with_metadata, make_scene, upsample_nearest

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

DATA = make_scene(bands=8, dtype="uint8")
VALID = np.ones(DATA.shape[:2], bool)
VALID[:6, :4] = False
HEADER = "ENVI\nlines = 20\nsamples = 24\nbands = 3\nwavelength = {450, 550, 650}\nsun elevation = 50\n"
TIFF_HEADER = HEADER + "file type = TIFF\n"


def save_geotiff(path, data, alpha_index=None, mask=None, **options):
    """Write `data` (H, W, C) with rasterio, label the band `alpha_index` as alpha, and return `path`."""
    height, width, band_count = data.shape
    profile = {"crs": UTM.crs, "transform": rasterio.Affine(*UTM.transform), "dtype": data.dtype}
    with rasterio.open(path, "w", "GTiff", width, height, band_count, **profile, **options) as dataset:
        if alpha_index is not None:
            labels = list(dataset.colorinterp)
            labels[alpha_index] = ColorInterp.alpha
            dataset.colorinterp = labels
            dataset.scales = [1 if label == ColorInterp.alpha else 0.5 for label in labels]
        dataset.write(data.transpose(2, 0, 1))
        if mask is not None:
            dataset.write_mask(mask)
    return path


def assert_output_mask(input_path, expected_valid):
    """Assert that GDAL finds `expected_valid` (H, W, C), upsampled, as the mask of the super-resolved file."""
    high_res = super_resolve(read_cube(input_path), FunctionNetwork())
    for name in ("output.tif", "output.img"):
        write_cube(input_path.with_name(name), high_res)
        with rasterio.open(input_path.with_name(name)) as dataset:
            assert np.array_equal(dataset.read_masks().transpose(1, 2, 0) > 0, upsample_nearest(expected_valid, 2))


@pytest.mark.parametrize(("dtype", "opaque_value"), [("uint8", 255), ("int16", 32767), ("float32", 255)])
@pytest.mark.parametrize(("band_count", "alpha_index"), [(1, 1), (3, 3), (8, 8), (8, 3)])
def test_alpha_band_masks_output(tmp_path, band_count, alpha_index, dtype, opaque_value):
    alpha = VALID * opaque_value
    alpha[6, :4] = 128  # a feathered edge
    data = np.insert(DATA[..., :band_count].astype(dtype), alpha_index, alpha, axis=2)
    path = save_geotiff(tmp_path / "a.tif", data, alpha_index)
    cube = read_cube(path)
    assert np.array_equal(cube.data[VALID], DATA[VALID, :band_count])
    assert cube.scales.tolist() == [0.5] * band_count
    assert_output_mask(path, np.dstack([VALID] * band_count))


def test_read_cube_drops_opaque_alpha_band(tmp_path):
    path = save_geotiff(tmp_path / "a.tif", np.insert(DATA[..., :3], 3, 255, axis=2))
    assert np.array_equal(read_cube(path).data, DATA[..., :3])


def test_read_cube_keeps_near_infrared_band_with_default_alpha_label(tmp_path):
    data = DATA[..., :4].copy()
    data[:15] = 0
    np.testing.assert_array_equal(read_cube(save_geotiff(tmp_path / "a.tif", data)).data, data, strict=True)


@pytest.mark.parametrize("is_internal", [True, False])
@pytest.mark.parametrize("nodata", [None, 255])
def test_mask_and_nodata_value_mask_output(tmp_path, is_internal, nodata):
    data = DATA.copy()
    data[10, 10, 2] = 255
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal):
        path = save_geotiff(tmp_path / "a.tif", data, mask=VALID, nodata=nodata)
    assert_output_mask(path, VALID[..., None] & (data != nodata))


def test_mask_of_geotiff_converted_to_envi_masks_output(tmp_path):
    rasterio.shutil.copy(save_geotiff(tmp_path / "a.tif", DATA, mask=VALID), tmp_path / "b.img", driver="ENVI")
    assert_output_mask(tmp_path / "b.hdr", np.dstack([VALID] * 8))


def test_per_band_masks_mask_output(tmp_path):
    valid = np.dstack([VALID, VALID[::-1]])
    with rasterio.open(save_geotiff(tmp_path / "a.tif.msk", valid * np.uint8(255)), "r+") as dataset:
        dataset.update_tags(INTERNAL_MASK_FLAGS_1=0, INTERNAL_MASK_FLAGS_2=0)
    assert_output_mask(save_geotiff(tmp_path / "a.tif", DATA[..., :2]), valid)


@pytest.mark.parametrize("valid", [VALID, np.ones_like(VALID)])
def test_read_cube_applies_alpha_channel_of_band_images(tmp_path, valid):
    for index in range(2):
        Image.fromarray(np.dstack([DATA[..., index], valid * np.uint8(255)])).save(tmp_path / f"{index}.png")
    cube = read_cube(tmp_path)
    assert np.array_equal(cube.valid(), np.dstack([valid, valid]))
    assert cube.data.dtype == (np.uint8 if valid.all() else np.float32)


@pytest.mark.parametrize(
    ("header_name", "header"), [("a.hdr", TIFF_HEADER), ("a.HDR", HEADER), ("a.tif.hdr", HEADER)], ids=range(3)
)
def test_read_cube_merges_envi_header_of_tiff(tmp_path, header_name, header):
    save_geotiff(tmp_path / "a.tif", DATA[..., :3], compress="deflate")
    (tmp_path / header_name).write_text(header + "map info = {UTM, 1, 1, 0, 0, 1, 1, 11, North, WGS-84}")
    for name in ("a.tif", header_name):
        cube = read_cube(tmp_path / name)
        assert np.array_equal(cube.data, DATA[..., :3])
        assert cube.wavelengths.tolist() == [450, 550, 650]
        assert cube.envi_entries == {"sun elevation": "50"}
        assert cube.georeference.transform == UTM.transform


def test_read_cube_removes_alpha_band_from_envi_header_of_tiff(tmp_path):
    path = save_geotiff(tmp_path / "a.tif", np.dstack([DATA[..., :2], VALID]), alpha_index=2)
    (tmp_path / "a.hdr").write_text(TIFF_HEADER)
    assert read_cube(path).wavelengths.tolist() == [450, 550]


@pytest.mark.parametrize("raw_name", ["a.img", "a.rfl"])
def test_envi_header_of_raw_file_is_not_a_tiff_sidecar(tmp_path, raw_name):
    (tmp_path / "a.hdr").write_text(HEADER)
    (tmp_path / raw_name).touch()
    for _ in range(2):
        write_cube(tmp_path / "a.tif", DATA[..., :3], overwrite=True)
    assert read_cube(tmp_path / "a.tif").wavelengths is None
    assert (tmp_path / "a.hdr").exists()


def test_read_cube_rejects_tiff_header_of_another_shape(tmp_path):
    (tmp_path / "a.hdr").write_text(TIFF_HEADER)
    with pytest.raises(InputError, match=r"a\.hdr describes a TIFF of shape \(20, 24, 3\), got \(20, 24, 8\)"):
        read_cube(save_geotiff(tmp_path / "a.tif", DATA))


def test_write_cube_replaces_tiff_header_only_with_its_tiff(tmp_path):
    (tmp_path / "a.hdr").write_text(TIFF_HEADER)
    with pytest.raises(InputError, match=r"a\.hdr would be read as its header"):
        write_cube(tmp_path / "a.tif", DATA, overwrite=True)
    save_geotiff(tmp_path / "a.tif", DATA[..., :3])
    with pytest.raises(InputError, match=r"header path of a\.tif"):
        write_cube(tmp_path / "a.hdr", DATA, overwrite=True)
    write_cube(tmp_path / "a.tif", DATA, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]


@pytest.mark.parametrize("max_classic_bytes", [0, 10**9])
@pytest.mark.parametrize("tile_size", [7, 16, 40, 512])
def test_write_cube_assembles_blocks_from_unaligned_tiles(tmp_path, monkeypatch, tile_size, max_classic_bytes):
    monkeypatch.setattr(writing, "TILE_SIZE_PIXELS", tile_size)
    monkeypatch.setattr(geotiff, "MAX_CLASSIC_TIFF_BYTES", max_classic_bytes)
    data = make_scene(50, 70, 3, "int16", 3000)
    write_cube(tmp_path / "a.tif", data, chunk_side=16)
    assert np.array_equal(tifffile.imread(tmp_path / "a.tif"), data.transpose(2, 0, 1))
    with rasterio.open(tmp_path / "a.tif") as dataset:
        assert dataset.block_shapes[0] == (16, 16)
        assert np.array_equal(dataset.read(), data.transpose(2, 0, 1))


def test_round_trip_logs_nothing_for_maximum_nodata_value(tmp_path, caplog):
    write_cube(tmp_path / "a.tif", Cube(make_scene(bands=1, dtype="int16"), nodata=32767))
    assert read_cube(tmp_path / "a.tif").nodata == 32767
    assert not caplog.text


@pytest.mark.parametrize("missing_bytes", [1, 100, 10_000])
@pytest.mark.parametrize("name", ["a.tif", "a.bip", "a.bsq"])
def test_failed_write_raises_silently_and_preserves_output(tmp_path, capfd, name, missing_bytes):
    resource = pytest.importorskip("resource")
    cube = make_cube_with_metadata(make_scene(32, 32, 20))
    write_cube(tmp_path / name, cube)
    expected_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / name).stat().st_size - missing_bytes, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{name}: cannot be written: File too large$"):
            write_cube(tmp_path / name, make_cube_with_metadata(cube.data + 1), overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected_contents
    assert capfd.readouterr().err == ""


def test_geotiff_rejects_non_utf8_path(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.tif")
    with pytest.raises(InputError, match=r"requires a UTF-8 path, got the name b'caf\\xe9.tif'"):
        write_cube(path, DATA)
    try:
        save_geotiff(tmp_path / "a.tif", DATA).rename(path)
    except OSError:
        pytest.skip("the file system requires UTF-8 names")
    with pytest.raises(InputError, match="requires a UTF-8 path"):
        read_cube(path)


def test_read_cube_takes_linear_time_in_band_count(tmp_path):
    def measure_cpu_seconds(path):
        start = time.process_time()
        read_cube(path)
        return time.process_time() - start

    paths = [tmp_path / f"{band_count}.tif" for band_count in (500, 5000)]
    for path in paths:
        write_cube(path, np.ones((16, 16, int(path.stem)), np.int16))
    short_seconds, long_seconds = (min(measure_cpu_seconds(path) for _ in range(3)) for path in paths)
    assert long_seconds < 30 * short_seconds  # linear is 10, and quadratic is 100
