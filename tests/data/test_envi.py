import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import rasterio
import rasterio.shutil

from hsrblocks import Cube, read_cube, super_resolve, write_cube
from hsrblocks.errors import InputError
from tests.cubes import UTM, FunctionNetwork, make_scene

DATA = make_scene(4, 5, 3, "int16", 3000)
BODY = DATA.transpose(0, 2, 1).astype(">i2").tobytes()  # big-endian BIL
HEADER = """ENVI
description = {A field, flown
  at noon}
samples = 5
lines = 4
bands = 3
header offset = 0
data type = 2
interleave = bil
byte order = 1
map info = {UTM, 1.5, 1.5, 500015, 4099985, 30, 30, 11, North, WGS-84}
data ignore value = -9999
wavelength = {450.5, 550,
 650}
"""
CARRIED_ENTRIES = {
    "data reflectance gain values": "{0.0001, 0.0002, 0.0003}",
    "acquisition time": "2024-05-01T10:00:00Z",
    "sun elevation": "50",
    "exposure_time": "4.5 µs",
}
GRID_ENTRIES = {"pixel size": "{30, 30}", "x start": "101", "y_start": "7", "gsd": "30", "dem file": "dem.img"}


def save_envi(directory, header=HEADER, body=BODY, names=("a.img", "a.hdr")):
    """Write a data file and a header, and return the path of the header."""
    data_name, header_name = names
    (directory / data_name).write_bytes(body)
    (directory / header_name).write_bytes(header if isinstance(header, bytes) else header.encode())
    return directory / header_name


@pytest.mark.parametrize(
    "header",
    [
        HEADER,
        HEADER.replace("\n", "\r\n"),
        HEADER.replace("\n", "\r"),
        HEADER.encode("utf-8-sig"),
        HEADER.replace("field", "café").encode("latin-1"),
        HEADER.upper().replace("NORTH", "North"),
        HEADER.replace(" = ", "="),
        HEADER.replace(" ", "\N{NO-BREAK SPACE}"),
        HEADER.replace(" = ", "\t=  ").replace("\n", " \n\n"),
        HEADER.replace("650}", "650,\n}"),
        HEADER.replace("wavelength = {", "wavelength =\n{"),
        HEADER.replace("bands = 3", "; bands = 4\nbands = 3\nbands = 3"),
        HEADER.replace(" 550,", " " * 20_000 + "550,"),
        HEADER.replace("wavelength = {450.5, 550,\n 650}", "band names = {450.5 nm, 550 nm, 650 nm}"),
        HEADER.replace("wavelength =", "wavelengths ="),
        HEADER + "wavelengths = {450.50, 550.00, 650.00}",
    ],
    ids=range(16),
)
def test_read_cube_accepts_header_syntax_variants(tmp_path, header):
    cube = read_cube(save_envi(tmp_path, header))
    assert np.array_equal(cube.data, DATA)
    assert cube.data.dtype == np.int16
    assert cube.wavelengths.tolist() == [450.5, 550, 650]
    assert cube.nodata == -9999
    assert cube.georeference.transform == (30, 0, 500_000, 0, -30, 4_100_000)
    assert rasterio.CRS.from_user_input(cube.georeference.crs).to_epsg() == 32611


@pytest.mark.parametrize(
    "names",
    [("a", "a.hdr"), ("a.dat", "a.dat.hdr"), ("A.RAW", "A.HDR"), ("a.v2.rfl", "a.v2.hdr"), ("[é] b.bil", "[é] b.hdr")],
)
def test_read_cube_accepts_header_or_data_path(tmp_path, names):
    save_envi(tmp_path, names=names).with_suffix(".png").touch()
    for name in names:
        assert np.array_equal(read_cube(tmp_path / name).data, DATA)


def test_read_cube_applies_header_offset(tmp_path):
    body = b"1234567" + BODY
    assert np.array_equal(read_cube(save_envi(tmp_path, HEADER.replace("offset = 0", "offset = 7"), body)).data, DATA)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lines = 4", "lines = 5", "truncated"),
        ("lines = 4", "lines = 4000000000000", "truncated"),
        ("lines = 4", "lines = 3", "header does not match the data"),
        ("type = 2", "type = 1", "header does not match the data"),
        ("type = 2", "type = 6", "data type 6"),
        ("lines = 4", "lines = -4", r"at least 1, got \(-4, 5, 3\)"),
        ("offset = 0", "offset = -1", "'header offset' to be at least 0, got -1"),
        ("order = 1", "order = 2", "'byte order' to be 0 or 1, got 2"),
        ("lines = 4", "lines = four", "'lines'.*'four'"),
        ("lines = 4", "", "missing key 'lines'"),
        ("lines = 4", "lines = 4\nlines = 2", "duplicate key 'lines'"),
        ("interleave = bil", "", "interleave"),
        ("550,", "", "2 values, but the cube has 3 bands"),
        ("650}", "650", "unclosed brace.*'wavelength'"),
        ("WGS-84}", "WGS-84", "unclosed brace.*'map info'"),
        ("500015", "east", "map info"),
        ("ENVI", "BYTEORDER I", "not an ENVI header"),
        ("bands = 3", "bands = 3\nfile compression = 1", "compressed"),
    ],
)
def test_read_cube_rejects_invalid_header(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_cube(save_envi(tmp_path, HEADER.replace(old, new)))


def test_read_cube_requires_one_header_and_one_data_file(tmp_path):
    save_envi(tmp_path)
    save_envi(tmp_path, names=("a.dat", "a.hdr"))
    with pytest.raises(InputError, match=r"a\.dat or a\.img"):
        read_cube(tmp_path / "a.hdr")
    (tmp_path / "a.hdr").rename(tmp_path / "b.hdr")
    with pytest.raises(InputError, match="data file is missing"):
        read_cube(tmp_path / "b.hdr")
    with pytest.raises(InputError, match="no ENVI header"):
        read_cube(tmp_path / "a.img")


@pytest.fixture
def gdal_converted_path(tmp_path):
    """Convert a GeoTIFF as `gdal_translate -of ENVI` does, which stores the wavelengths only in a sidecar."""
    cube = Cube(DATA, wavelengths=[1, 1.5, 2], fwhm=[0.1, 0.2, 0.3], good_bands=[1, 0, 1], wavelength_units="um")
    write_cube(tmp_path / "a.tif", cube)
    rasterio.shutil.copy(tmp_path / "a.tif", tmp_path / "a.img", driver="ENVI")
    assert "\nwavelength" not in (tmp_path / "a.hdr").read_text()
    return tmp_path / "a.img"


def test_read_cube_reads_wavelengths_from_sidecar(gdal_converted_path):
    cube = read_cube(gdal_converted_path)
    assert (list(cube.wavelengths), list(cube.fwhm)) == ([1, 1.5, 2], [0.1, 0.2, 0.3])
    assert (list(cube.good_bands), cube.wavelength_units) == ([True, False, True], "um")


def test_read_cube_prefers_header_wavelengths_to_sidecar(gdal_converted_path):
    cube = read_cube(save_envi(gdal_converted_path.parent))
    assert (list(cube.wavelengths), cube.fwhm, cube.wavelength_units) == ([450.5, 550, 650], None, None)


def test_read_cube_ignores_sidecar_with_different_band_count(gdal_converted_path):
    header = HEADER.partition("wavelength")[0].replace("bands = 3", "bands = 1").replace("lines = 4", "lines = 12")
    assert read_cube(save_envi(gdal_converted_path.parent, header)).wavelengths is None


def test_read_cube_tolerates_truncated_sidecar(gdal_converted_path):
    sidecar_path = gdal_converted_path.with_name("a.img.aux.xml")
    sidecar_path.write_bytes(sidecar_path.read_bytes()[:-30])
    assert np.array_equal(read_cube(gdal_converted_path).data, DATA)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_read_cube_decodes_micro_sign(tmp_path, encoding):
    header = HEADER + "wavelength units = µm\ndata units = µW/cm²\n"
    cube = read_cube(save_envi(tmp_path, header.encode(encoding)))
    assert (cube.wavelength_units, cube.units) == ("µm", "µW/cm²")


@pytest.mark.parametrize("name", ["b.hdr", "b.tif"])
def test_super_resolve_carries_entries_that_stay_true(tmp_path, name):
    header = HEADER + "".join(f"{key} = {value}\n" for key, value in (CARRIED_ENTRIES | GRID_ENTRIES).items())
    write_cube(tmp_path / name, super_resolve(read_cube(save_envi(tmp_path, header)), FunctionNetwork()))
    assert read_cube(tmp_path / name).envi_entries == CARRIED_ENTRIES | {"description": "{A field, flown at noon}"}
    with rasterio.open(tmp_path / name.replace(".hdr", ".img")) as dataset:
        tags = {key.replace("_", " "): value for key, value in dataset.tags(ns="ENVI").items()}
        assert dataset.shape == (8, 10)
    assert tags["sun elevation"] == "50"
    assert not tags.keys() & GRID_ENTRIES.keys()


def test_write_cube_omits_entries_that_contradict_the_cube(tmp_path):
    cube = Cube(DATA, envi_entries=CARRIED_ENTRIES | {"Byte_Order": "1", "note": "a\nlines = 9"})
    write_cube(tmp_path / "a.hdr", replace(cube, data=DATA[..., :2]))
    actual = read_cube(tmp_path / "a.hdr")
    assert np.array_equal(actual.data, DATA[..., :2])
    assert list(actual.envi_entries) == ["acquisition time", "sun elevation", "exposure_time", "note"]


def test_write_cube_wraps_long_entries_for_gdal(tmp_path):
    entries = {"solar irradiance": "{" + ", ".join(["1234.5678"] * 1500) + "}", "sun elevation": "50"}
    write_cube(tmp_path / "a.img", Cube(make_scene(2, 2, 1500), georeference=UTM, envi_entries=entries))
    assert read_cube(tmp_path / "a.img").envi_entries == entries
    with rasterio.open(tmp_path / "a.img") as dataset:
        assert dataset.tags(ns="ENVI")["sun_elevation"] == "50"


@pytest.mark.parametrize("name", ["b.npz", "b.mat"])
def test_write_cube_keeps_other_fields_if_format_lacks_envi_entries(tmp_path, caplog, name):
    write_cube(tmp_path / name, read_cube(save_envi(tmp_path)))
    assert read_cube(tmp_path / name).wavelengths.tolist() == [450.5, 550, 650]
    assert "does not store envi_entries" in caplog.text


@pytest.mark.parametrize(("data_name", "output_name"), [("a.dat", "a.img"), ("a.rfl", "a.img"), ("a.rfl", "a.hdr")])
def test_write_cube_does_not_replace_header_of_another_file(tmp_path, data_name, output_name):
    header_path = save_envi(tmp_path, names=(data_name, "a.hdr"))
    with pytest.raises(InputError, match=f"header path of {data_name}"):
        write_cube(tmp_path / output_name, make_scene(), overwrite=True)
    assert header_path.read_text() == HEADER


def test_write_cube_does_not_replace_unrelated_file_with_same_stem(tmp_path):
    (tmp_path / "a.dat").write_text("notes")
    write_cube(tmp_path / "a.hdr", DATA, overwrite=True)
    with pytest.raises(InputError, match=r"a\.dat or a\.img"):
        write_cube(tmp_path / "a.hdr", DATA, overwrite=True)
    assert (tmp_path / "a.dat").read_text() == "notes"


@pytest.mark.parametrize("suffix", [".img", ".rfl"])
def test_read_cube_lists_directory_at_most_once(tmp_path, monkeypatch, suffix):
    header = HEADER.replace("map info", "; map info")
    paths = [save_envi(tmp_path, header, names=(f"{index}{suffix}", f"{index}.hdr")) for index in range(10)]
    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, mock.Mock(wraps=getattr(os, name)))
    for path in paths:
        read_cube(path)
    assert os.listdir.call_count + os.scandir.call_count <= 1
