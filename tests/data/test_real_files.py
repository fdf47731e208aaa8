import numpy as np
import pytest
import rasterio

from hsrblocks import read_cube, super_resolve, write_cube
from hsrblocks.data.band_axis import find_band_axis
from hsrblocks.errors import InputError
from tests.cubes import assert_same_metadata, make_small_model, upsample_nearest

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

SHAPE_BY_FILE = {
    "ang20160910t185702_2rdn_img": (25, 30, 425),
    "ang20170323t202244_rdn_7000-7010": (10, 10, 425),
    "corn-kernel-hyperspectral.raw": (31, 43, 580),
    "envi_rgbsmall_bsq.img": (49, 50, 3),
    "envi_rgbsmall_bil.img": (49, 50, 3),
    "envi_rgbsmall_bip.img": (49, 50, 3),
    "uint16_envi_bigendian.dat": (20, 20, 1),
    "aea.dat": (3, 434, 1),
    "rotation.img": (1, 1, 1),
    "RGB.byte.tif": (718, 791, 3),
    "SJER_052_hyperspectral.tif": (40, 40, 426),
    "SalinasA_corrected.mat": (83, 86, 204),
    "salton_sea_roi.mat": (51, 56, 224),
    "jasperRidge2_R198.mat": (100, 100, 198),
    "low_rank_sparsity_clean.mat": (36, 36, 128),
}


def sum_valid_pixels(cube):
    return np.where(cube.valid(), cube.data, 0).sum((0, 1), dtype=float)


@pytest.mark.parametrize("name", SHAPE_BY_FILE)
def test_super_resolve_preserves_band_means_and_georeference_of_real_files(real_data, tmp_path, name):
    path = real_data / "files" / name
    cube = read_cube(path)
    assert cube.data.shape == SHAPE_BY_FILE[name]
    high_res = super_resolve(cube, make_small_model())
    assert np.array_equal(high_res.valid(), upsample_nearest(cube.valid(), 2))
    np.testing.assert_allclose(sum_valid_pixels(high_res) / 4, sum_valid_pixels(cube), rtol=0.005)
    if path.suffix == ".mat":
        return
    for output_path in (tmp_path / "out.img", tmp_path / "out.tif"):
        write_cube(output_path, high_res)
        assert read_cube(output_path).metadata().keys() == cube.metadata().keys()
        with rasterio.open(path) as source, rasterio.open(output_path) as result:
            assert np.array_equal(source.read().transpose(1, 2, 0), cube.data)
            assert result.nodata == source.nodata
            assert (result.crs or rasterio.CRS()).to_dict() == (source.crs or rasterio.CRS()).to_dict()
            if cube.georeference:
                for row, column in [(0, 0), source.shape, (0, source.width)]:
                    expected_xy = source.xy(row, column, offset="ul")
                    assert result.xy(2 * row, 2 * column, offset="ul") == pytest.approx(expected_xy, abs=1e-6)


def test_read_cube_reads_metadata_of_real_files(real_data):
    directory = real_data / "files"
    assert_same_metadata(read_cube(directory / "aea.hdr"), read_cube(directory / "aea.dat"))
    assert read_cube(directory / "ang20160910t185702_2rdn_img.hdr").wavelengths[0] == 376.44
    assert read_cube(directory / "ang20170323t202244_rdn_7000-7010.hdr").fwhm[0] == 5.57
    salton = read_cube(directory / "salton_sea_roi.mat")
    assert np.array_equal(salton.good_bands, salton.valid().all((0, 1)))
    assert salton.fwhm is None
    assert np.array_equal(
        read_cube(directory / "jasperRidge2_R198.mat").data, np.load(real_data / "test/jasper_ridge.npz")["cube"]
    )


def test_find_band_axis_handles_both_layouts_of_real_cubes(real_data):
    npz_paths = list(real_data.glob("t*/*.npz"))
    assert npz_paths
    for path in npz_paths + [real_data / "files" / name for name in SHAPE_BY_FILE if name != "rotation.img"]:
        data = read_cube(path).data
        assert find_band_axis(data, path.name) == 2, path.name
        if data.shape[2] > 3:
            assert find_band_axis(data.transpose(2, 0, 1), path.name) == 0, path.name
        else:
            with pytest.raises(InputError, match="--band-axis"):
                find_band_axis(data.transpose(2, 0, 1), path.name)
