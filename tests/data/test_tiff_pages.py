import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from hsrblocks import read_cube
from hsrblocks.data import open_cube
from hsrblocks.errors import InputError
from tests.cubes import UTM, make_scene

DATA = make_scene(36, 44, 31, "uint16", 60_000)
BANDS_FIRST_DATA = DATA.transpose(2, 0, 1)


def save_with_pillow(path, planes, **options):
    pages = [Image.fromarray(plane) for plane in planes]
    pages[0].save(path, save_all=True, append_images=pages[1:], **options)


def save_with_overviews(path, planes):
    with tifffile.TiffWriter(path) as tiff:
        for plane in planes:
            tiff.write(plane, metadata=None)
            tiff.write(plane[::2, ::2], subfiletype=1, metadata=None)


SAVE_FUNCTIONS = {
    "pillow": save_with_pillow,
    "lzw": lambda path, array: save_with_pillow(path, array, compression="tiff_lzw"),
    "overviews": save_with_overviews,
    "tifffile": tifffile.imwrite,
    "bigtiff": lambda path, array: tifffile.imwrite(path, array, bigtiff=True, byteorder=">", compression="zlib"),
    "single ifd": lambda path, array: tifffile.imwrite(path, array, truncate=True),
    "ome": lambda path, array: tifffile.imwrite(path, array, ome=True),
    "imagej": lambda path, array: tifffile.imwrite(path, array, imagej=True),
    "large imagej": lambda path, array: tifffile.imwrite(path, array, imagej=True, truncate=True, byteorder=">"),
}


@pytest.mark.parametrize("array", [BANDS_FIRST_DATA, DATA], ids=["bands", "rows"])
@pytest.mark.parametrize("variant", SAVE_FUNCTIONS)
def test_open_cube_detects_pages_as_bands_or_rows(tmp_path, caplog, variant, array):
    SAVE_FUNCTIONS[variant](tmp_path / "a.tif", array)
    with open_cube(tmp_path / "a.tif") as cube:
        np.testing.assert_array_equal(cube.data[:], DATA, strict=True)
        assert np.array_equal(cube.data[3:20:2, 5:40:3, 2::7], DATA[3:20:2, 5:40:3, 2::7])
    assert ("each page is a row" in caplog.text) == (array is DATA)


@pytest.mark.parametrize(
    "array", [DATA[..., :2], np.random.default_rng(0).random((20, 24, 28))], ids=["few bands", "noise"]
)
def test_read_cube_requires_band_axis_for_ambiguous_pages(tmp_path, array):
    tifffile.imwrite(tmp_path / "a.tif", array, photometric="minisblack")
    with pytest.raises(InputError, match=r"multi-page TIFF.*band_axis=0.*band_axis=2.*--band-axis"):
        read_cube(tmp_path / "a.tif")
    assert np.array_equal(read_cube(tmp_path / "a.tif", band_axis=2).data, array)
    assert np.array_equal(read_cube(tmp_path / "a.tif", band_axis=0).data, array.transpose(1, 2, 0))


def test_read_cube_detects_pages_as_rows_of_few_bands(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", DATA[..., ::4])
    assert np.array_equal(read_cube(tmp_path / "a.tif").data, DATA[..., ::4])


@pytest.mark.parametrize(("variant", "page_count"), [("tifffile", 6), ("pillow", 20)])
def test_read_cube_treats_few_or_separately_saved_pages_as_bands(tmp_path, variant, page_count):
    noise = np.random.default_rng(0).integers(0, 255, (page_count, 24, 28), np.uint8)
    SAVE_FUNCTIONS[variant](tmp_path / "a.tif", noise)
    assert np.array_equal(read_cube(tmp_path / "a.tif").data, noise.transpose(1, 2, 0))


def test_read_cube_keeps_nodata_of_pages(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", DATA, extratags=[("GDAL_NODATA", "s", 0, "7", False)])
    cube = read_cube(tmp_path / "a.tif")
    assert cube.nodata == 7
    assert np.array_equal(cube.data, DATA)


def test_read_cube_treats_georeferenced_pages_as_bands(tmp_path):
    profile = {"height": 44, "width": 31, "count": 1, "dtype": "uint16", "transform": rasterio.Affine(*UTM.transform)}
    for page_index, page in enumerate(DATA):
        with rasterio.open(tmp_path / "a.tif", "w", "GTiff", append_subdataset=page_index > 0, **profile) as dataset:
            dataset.write(page, 1)
    cube = read_cube(tmp_path / "a.tif")
    assert np.array_equal(cube.data, DATA.transpose(1, 2, 0))
    assert cube.georeference.transform == UTM.transform


@pytest.mark.parametrize("kept_fraction", [0.02, 0.3, 0.9])
@pytest.mark.parametrize("variant", SAVE_FUNCTIONS)
def test_read_cube_rejects_truncated_pages(tmp_path, variant, kept_fraction):
    path = tmp_path / "a.tif"
    SAVE_FUNCTIONS[variant](path, BANDS_FIRST_DATA)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match="truncated"):
        read_cube(path)


@pytest.mark.parametrize("page_count", [5, 120])
def test_read_cube_rejects_cyclic_page_chain(tmp_path, page_count):
    path = tmp_path / "a.tif"
    save_with_pillow(path, np.zeros((page_count, 4, 4), np.uint8))
    with tifffile.TiffFile(path) as tiff:
        first_page_offset = tiff.pages.first.offset
        last_link_offset = tiff.pages.next_page_offset
    with path.open("r+b") as file:
        file.seek(last_link_offset)
        file.write(first_page_offset.to_bytes(4, "little"))
    with pytest.raises(InputError, match="corrupt"):
        read_cube(path)
