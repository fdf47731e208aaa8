"""The `hsrblocks upscale` command."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import rasterio
from PIL import Image

from hsrblocks import read_cube, save_model, super_resolve, write_cube
from hsrblocks.cli import main
from hsrblocks.cli.app import console
from hsrblocks.inference import pipeline
from tests.cubes import assert_same_metadata, make_cube_with_metadata, make_scene, make_small_model

CUBE = make_cube_with_metadata(make_scene(40, 44, dtype="int16", peak=3000))
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and resource limits")


@pytest.fixture
def run_upscale(tmp_path, monkeypatch, capfd):
    """Write scene.hdr and x2.safetensors to `tmp_path`, and return a function that runs the command there.

    The function returns the exit code and the text on standard error.
    """
    monkeypatch.chdir(tmp_path)
    write_cube("scene.hdr", CUBE)
    save_model(make_small_model(), "x2.safetensors")

    def run_command(arguments):
        model_arguments = [] if "--model" in arguments else ["--model", "x2.safetensors"]
        argv = ["hsrblocks", "upscale", *arguments.split(), *model_arguments, "--device", "cpu"]
        monkeypatch.setattr(sys, "argv", argv)
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capfd.readouterr().err

    return run_command


def snapshot_directory(directory):
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("out.tif", ""),
        ("new/out.hdr", ""),
        ("out.bsq", ""),
        ("out.npz", ""),
        ("out.mat", ""),
        ("out.mat", "--mat-version 7.3"),
    ],
)
def test_upscale_output_matches_super_resolve(run_upscale, output, options):
    assert run_upscale(f"scene.hdr {output} {options} --tile 16") == (0, "")
    actual = read_cube(output)
    expected = super_resolve(CUBE, "x2.safetensors", tile=16, device="cpu")
    np.testing.assert_array_equal(actual.data, expected.data, strict=True)
    assert_same_metadata(actual, expected)


def test_upscale_preserves_bounds_and_applies_dtype_and_ensemble(run_upscale):
    exit_code, _ = run_upscale("scene.img out.tif --scale 2 --dtype float32 --ensemble")
    assert exit_code == 0
    with rasterio.open("scene.img") as low_res, rasterio.open("out.tif") as high_res:
        assert high_res.bounds == low_res.bounds
        assert high_res.crs == low_res.crs
        assert high_res.res == (15, 15)
        assert set(high_res.dtypes) == {"float32"}
    expected = super_resolve(CUBE, "x2.safetensors", dtype="float32", ensemble=True, device="cpu")
    np.testing.assert_allclose(read_cube("out.tif").data, expected.data, rtol=1e-6)


def test_upscale_writes_outputs_and_previews_to_directory(run_upscale, tmp_path):
    np.save("first.npy", make_scene(30, 34, 40).transpose(2, 0, 1))
    exit_code, stderr = run_upscale("scene.hdr first.npy outputs --preview")
    assert exit_code == 0
    assert stderr.count("note: first.npy: inferred from the values that the bands come first") == 1
    expected_names = {"scene_x2.hdr", "scene_x2.img", "scene_x2_preview.png", "first_x2.npy", "first_x2_preview.png"}
    assert {path.name for path in (tmp_path / "outputs").iterdir()} == expected_names

    exit_code, _ = run_upscale("scene.hdr outputs --format tif --preview named.png")
    assert exit_code == 0
    assert (tmp_path / "outputs/scene_x2.tif").exists()
    with Image.open("named.png") as preview:
        assert preview.width > 1.8 * preview.height
        assert len(preview.getcolors(10**6)) > 1000


def test_upscale_applies_variable_band_axis_and_nodata(run_upscale):
    unselected, selected = np.random.default_rng(0).integers(0, 9, (2, 6, 7, 8), np.int16)
    np.savez("two.npz", a=unselected, b=selected)
    exit_code, _ = run_upscale("two.npz out.tif --variable b --band-axis 0 --nodata 0")
    assert exit_code == 0
    assert np.array_equal(read_cube("out.tif").valid()[::2, ::2], selected.transpose(1, 2, 0) != 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("scene.hdr", "expected an input path and an output path"),
        ("missing.tif out.tif", "missing.tif: no such file"),
        ("short.hdr out.tif", "truncated"),
        ("scene.hdr short.hdr outputs/", "truncated"),
        ("scene.hdr out.tif --model fixed.safetensors", "scene.hdr: the model expects 5 bands, but the cube has 12"),
        ("scene.hdr out.tif --model short.img", "damaged"),
        ("scene.hdr out.tif --scale 4", "the model's scale of 2, got 4"),
        ("scene.hdr out.hdr --dtype int8", "ENVI does not support int8"),
        ("scene.hdr out.jp2", "cannot write .jp2"),
        ("scene.hdr scene.img/out.tif", "not a writable directory"),
        ("scene.hdr short.img", "short.img exists"),
        ("scene.hdr short.dat", "short.hdr exists"),
        ("scene.hdr out.tif --preview old.png", "old.png exists"),
        ("scene.hdr out.tif --preview a.png b.png", "--preview takes one path"),
        ("scene.hdr scene.img --overwrite", "inputs are never overwritten"),
        ("scene.img scene.dat --overwrite", "scene.hdr belongs to the input"),
        ("scene.hdr link.npy --overwrite", "inputs are never overwritten"),
        ("scene.hdr missing/../scene.img --overwrite", "inputs are never overwritten"),
        ("scene.hdr short.dat --overwrite", "short.hdr is the header path of short.img"),
        ("scene.hdr scene.img.dat", "scene.img.hdr is the header path of scene.img"),
        ("scene.hdr orphan.tif", "orphan.tif.aux.xml exists"),
        ("bands bands/band_3.tif", "could be read as a band of the input bands"),
        ("bands out.tif --preview bands/band_3.png", "could be read as a band of the input bands"),
        ("scene.hdr out.tif --blur box", "without blur conditioning"),
        ("scene.hdr scene.img outputs/", "would both be written"),
        ("scene.hdr short.hdr last.tif --overwrite", "OUTPUT must be a directory such as out/, got last.tif"),
    ],
)
def test_upscale_reports_invalid_input_in_one_line_before_inference(
    run_upscale, tmp_path, monkeypatch, arguments, message
):
    write_cube("short.hdr", CUBE)
    os.truncate("short.img", 1000)
    os.link("scene.img", "link.npy")
    (tmp_path / "old.png").touch()
    (tmp_path / "orphan.tif.aux.xml").touch()
    (tmp_path / "bands").mkdir()
    save_model(make_small_model(subspace={"blur_conditioning": False}), "x2.safetensors")
    save_model(make_small_model(in_chans=5), "fixed.safetensors")
    monkeypatch.setattr(pipeline, "predict_tile", lambda *_, **__: pytest.fail("inference started"))
    initial_snapshot = snapshot_directory(tmp_path)
    exit_code, stderr = run_upscale(arguments)
    assert exit_code == 1
    assert message in stderr
    assert stderr.count("\n") == 1
    assert snapshot_directory(tmp_path) == initial_snapshot


@pytest.fixture
def stdout_lines(monkeypatch):
    """The lines that the command prints on standard output."""
    lines = []
    monkeypatch.setattr(console, "print", lines.append)
    return lines


def test_upscale_reports_corrections_unless_disabled(run_upscale, stdout_lines):
    data = make_scene()
    data[5, 5, 5] = 1e5
    np.save("hot.npy", data)
    assert run_upscale("hot.npy a.npy --band-axis 2") == (0, "")
    assert "hot values excluded from the model: 1 " in stdout_lines[-1]
    assert run_upscale("hot.npy b.npy --band-axis 2 --no-corrections") == (0, "")
    assert stdout_lines[-1].startswith("b.npy")
    assert np.load("b.npy").min() < 0 <= np.load("a.npy").min()


def test_upscale_masks_undeclared_fill_value_unless_nodata_is_given(run_upscale):
    data = make_scene(dtype="int16", peak=3000)
    data[:, :5] = -9999
    np.save("border.npy", data)
    exit_code, stderr = run_upscale("border.npy a.tif --band-axis 2")
    assert exit_code == 0
    assert "border.npy: treating the undeclared fill value -9999 as nodata" in stderr
    assert np.array_equal(read_cube("a.tif").valid()[::2, ::2], data != -9999)
    assert run_upscale("border.npy b.tif --band-axis 2 --nodata nan") == (0, "")
    assert read_cube("b.tif").valid().all()


@pytest.mark.parametrize(
    ("is_conditioned", "provenance", "blur", "expected"),
    [
        (True, {}, None, ["assumed a narrow PSF"]),
        (True, {"degradation": {"type": "box"}}, None, ["assumed the PSF that the model was trained on (box blur)"]),
        (True, {}, "gaussian,fwhm=1.2", []),
        (False, {}, None, []),
    ],
)
def test_upscale_applies_blur_or_states_assumption(
    run_upscale, stdout_lines, is_conditioned, provenance, blur, expected
):
    model = make_small_model(subspace={"window": 12, "overlap": 4, "blur_conditioning": is_conditioned})
    model.provenance = provenance
    save_model(model, "x2.safetensors")
    assert run_upscale("scene.hdr out.tif --tile 16" + (f" --blur {blur}" if blur else "")) == (0, "")
    assert [line.partition(";")[0] for line in stdout_lines if "PSF" in line] == expected
    np.testing.assert_array_equal(read_cube("out.tif").data, super_resolve(CUBE, model, blur=blur, tile=16).data)


def test_upscale_overwrite_replaces_existing_output(run_upscale):
    write_cube("out.tif", CUBE)
    exit_code, _ = run_upscale("scene.hdr out.tif --overwrite")
    assert exit_code == 0
    assert read_cube("out.tif").data.shape == (80, 88, 12)


@requires_posix
@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("out.tif", ""),
        ("out.hdr", ""),
        ("out.npy", ""),
        ("out.npz", ""),
        ("out.mat", ""),
        ("out.mat", "--mat-version 7.3"),
    ],
)
def test_upscale_keeps_existing_output_on_write_failure(run_upscale, tmp_path, output, options):
    import resource

    write_cube(output, CUBE)
    initial_snapshot = snapshot_directory(tmp_path)
    super_resolve(CUBE, "x2.safetensors", device="cpu")  # write the kernel cache before the file size limit applies
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, hard_limit))
    try:
        exit_code, stderr = run_upscale(f"scene.hdr {output} {options} --overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert exit_code == 1
    assert "cannot be written" in stderr.splitlines()[-1]
    assert "Traceback" not in stderr
    assert snapshot_directory(tmp_path) == initial_snapshot


@requires_posix
def test_upscale_removes_temporary_files_on_sigterm(run_upscale, tmp_path, monkeypatch):
    initial_snapshot = snapshot_directory(tmp_path)
    monkeypatch.setattr(pipeline, "predict_tile", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    exit_code, _ = run_upscale("scene.hdr out.hdr")
    assert exit_code == 128 + signal.SIGTERM
    assert snapshot_directory(tmp_path) == initial_snapshot


@pytest.mark.usefixtures("run_upscale")
def test_upscale_leaves_no_output_file_if_process_is_killed(tmp_path):
    script = """
import itertools
import os

from torch.nn.functional import interpolate

from hsrblocks.cli import main
from hsrblocks.inference import pipeline

tile_indices = itertools.count()

def exit_on_third_tile(model, low_res, ensemble, **options):
    if next(tile_indices) == 2:
        os._exit(9)
    return interpolate(low_res, scale_factor=2)

pipeline.predict_tile = exit_on_third_tile
main()
"""
    arguments = ["upscale", "scene.hdr", "out.hdr", "--model", "x2.safetensors", "--tile", "16"]
    assert subprocess.run([sys.executable, "-c", script, *arguments], check=False).returncode == 9
    assert not list(tmp_path.glob("out*"))
