"""The `hsrblocks evaluate` command."""

import csv
import io
import json
import sys
import zlib

import numpy as np
import pytest
import scipy.io
import torch
import torch.nn.functional as F
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from hsrblocks import Cube, create_model, load_model, save_model, super_resolve, write_cube
from hsrblocks.errors import InputError
from hsrblocks.training.recipe_files import read_recipe
from hsrblocks.training.run import train
from tests.training.support import TINY_RECIPE, make_scene, run_cli, save_cube, write_yaml

CORNER_DEGRADATION = {"type": "gaussian", "sigma": 0.5, "size": 3, "phase": "corner"}


def save_checkpoint(path, name="hsrmamba_lite_x4", provenance=None, **options):
    save_model(create_model(name, **TINY_RECIPE["model_options"], **options), path, provenance=provenance)
    return path


def run_evaluate(*arguments):
    return run_cli("evaluate", *arguments).stdout


def evaluate_to_records(*arguments):
    return json.loads(run_evaluate(*arguments, "--format", "json", "--device", "cpu"))


@pytest.fixture
def model_path(tmp_path):
    return save_checkpoint(tmp_path / "custom.safetensors")


@pytest.fixture
def cube_path(tmp_path):
    return save_cube(tmp_path / "cube.npy", make_scene(rows=34))


def test_evaluate_reports_bicubic_psnr_that_matches_scikit_image(model_path, cube_path):
    scene = make_scene(rows=34)
    target = torch.tensor(scene[:32]).permute(2, 0, 1)[None]
    low_res = F.interpolate(target, (8, 10), mode="bicubic", antialias=True)
    prediction = F.interpolate(low_res, (32, 40), mode="bicubic")
    band_pairs = zip(target[0].numpy(), prediction[0].numpy(), strict=True)
    expected_psnr = np.mean([peak_signal_noise_ratio(*pair, data_range=scene.max()) for pair in band_pairs])

    bicubic_record, model_record = evaluate_to_records(model_path, "--data", cube_path)
    assert bicubic_record["method"] == "Bicubic"
    assert bicubic_record["psnr"] == pytest.approx(expected_psnr, abs=1e-4)
    assert model_record["method"] == "custom"
    assert model_record["convention"] == "standard"
    assert model_record["psnr"] != bicubic_record["psnr"]

    bicubic_record, _ = evaluate_to_records(model_path, "--data", cube_path, "--data-range", 10 * scene.max())
    assert bicubic_record["psnr"] == pytest.approx(expected_psnr + 20, abs=1e-4)


def test_evaluate_csv_and_json_have_stable_keys(model_path, cube_path):
    expected_header = "scene,pixels,scale,method,psnr,ssim,sam,ergas,quoted,degradation,convention,data_range"
    assert run_evaluate(model_path, "--data", cube_path, "--format", "csv").splitlines()[0] == expected_header
    records = evaluate_to_records(model_path, "--data", cube_path)
    assert [",".join(record) for record in records] == [expected_header, expected_header]


def test_evaluate_excludes_constant_bands_and_nodata(model_path, tmp_path):
    scene = make_scene()
    extended_scene = np.concatenate([scene, np.full_like(scene[..., :2], [7, np.nan])], 2)
    expected, _ = evaluate_to_records(model_path, "--data", save_cube(tmp_path / "a.npy", scene))
    actual, _ = evaluate_to_records(model_path, "--data", save_cube(tmp_path / "a.npy", extended_scene))
    assert actual == pytest.approx(expected)

    records_by_nodata = {}
    for nodata in (-9999, 30000):
        scene[:10] = nodata
        np.savez(tmp_path / "masked.npz", cube=scene, nodata=nodata)
        records_by_nodata[nodata] = evaluate_to_records(model_path, "--data", tmp_path / "masked.npz")
    assert records_by_nodata[-9999] == records_by_nodata[30000]
    bicubic_record, _ = records_by_nodata[-9999]
    assert bicubic_record["psnr"] == pytest.approx(expected["psnr"], abs=0.5)


def test_evaluate_scores_only_held_out_pixels_of_renamed_training_file(tmp_path):
    training_path = save_cube(tmp_path / "cube.npy", make_scene())
    other_path = save_cube(tmp_path / "other.npy", make_scene(1))
    overrides = {"data": {"degradation": CORNER_DEGRADATION, "band_step": 2}}
    recipe = read_recipe(write_yaml(tmp_path / "tiny.yaml", TINY_RECIPE), overrides)
    test_scores = train(recipe, training_path, tmp_path / "run", device="cpu")

    renamed_path = training_path.rename(tmp_path / "renamed.npy")
    records = evaluate_to_records(tmp_path / "run", "--data", renamed_path, other_path)
    assert [record["method"] for record in records] == ["Bicubic", "Bicubic, grid-aligned", "run"] * 3
    assert [record["pixels"] for record in records[::3]] == ["test region [48:64, 0:40]", "whole", "2 scenes"]
    renamed_psnr, other_psnr, mean_psnr = [record["psnr"] for record in records if record["method"] == "run"]
    assert renamed_psnr == pytest.approx(test_scores["psnr"])
    assert mean_psnr == pytest.approx((renamed_psnr + other_psnr) / 2)

    train(read_recipe(tmp_path / "run" / "recipe.yaml", {"data": {"test": 0}}), other_path, tmp_path / "no_test_split")
    with pytest.raises(InputError, match="no held-out pixels, because a model was trained or validated on it"):
        evaluate_to_records(tmp_path / "no_test_split", "--data", other_path)
    assert evaluate_to_records(tmp_path / "no_test_split", "--data", other_path, "--whole")[0]["pixels"] == "whole"


def test_evaluate_adds_published_scores_for_paper_scene(model_path, tmp_path):
    scipy.io.savemat(tmp_path / "PaviaU.mat", {"paviaU": make_scene(0, 610, 340, 103).astype(np.uint16)})
    arguments = [model_path, "--data", tmp_path / "PaviaU.mat", "--band-step", 50]
    records = evaluate_to_records(*arguments)
    assert records[0]["pixels"] == "test region [0:340, 0:340]"
    published_psnr = [(record["method"], record["psnr"]) for record in records if record["quoted"]]
    assert published_psnr == [("Bicubic", 24.5756), ("hsrmamba", 27.6545)]
    assert "| hsrmamba (quoted) | 27.65 | 0.7555 | 5.967 | 6.529 |" in run_evaluate(*arguments, "--format", "markdown")

    same_name_path = save_cube(tmp_path / "paviau.npy", make_scene())
    assert [record["quoted"] for record in evaluate_to_records(model_path, "--data", same_name_path)] == [False, False]


def test_evaluate_escapes_model_name_in_every_format_and_figure(cube_path, tmp_path):
    model_path = save_checkpoint(tmp_path / "=_a&b $^$ [bold]50%.safetensors")
    arguments = [model_path, "--data", cube_path]
    assert r"| =\_a&amp;b $^$ \[bold\]50% |" in run_evaluate(*arguments, "--format", "markdown")
    latex = run_evaluate(*arguments, "--format", "latex")
    assert r"=\_a\&b \$\textasciicircum{}\$ {[}bold]50\% &" in latex
    _, model_row = csv.DictReader(io.StringIO(run_evaluate(*arguments, "--format", "csv")))
    assert model_row["method"] == f"'{model_path.stem}"

    assert model_path.stem in run_evaluate(*arguments, "--figures", tmp_path, "-o", tmp_path / "scores.tex")
    assert (tmp_path / "scores.tex").read_text("utf-8") == latex
    for figure_name in ("maps", "bands", "spectra"):
        with Image.open(tmp_path / f"cube_x4_{figure_name}.png") as image:
            assert len(image.getcolors(2**24)) > 300


def test_evaluate_reports_bicubic_for_each_scale(model_path, cube_path, tmp_path):
    x2_path = save_checkpoint(tmp_path / "x2.safetensors", "hsrmamba_lite_x2")
    records = evaluate_to_records(model_path, x2_path, "--data", cube_path)
    actual = [(record["scale"], record["method"]) for record in records]
    assert actual == [(2, "Bicubic"), (2, "x2"), (4, "Bicubic"), (4, "custom")]


def test_evaluate_notes_sampling_phase_mismatch(model_path, cube_path):
    arguments = [model_path, "--data", cube_path, "--blur"]
    assert "custom was not trained on the corner phase" in run_evaluate(*arguments, "box,phase=corner")
    assert "was not trained on" not in run_evaluate(*arguments, "box")


def test_evaluate_disambiguates_models_with_same_filename(cube_path, tmp_path):
    names = ["a/seed0/model", "b/seed0/model", "b/seed1/model", "b/Bicubic"]
    model_paths = [save_checkpoint(tmp_path / f"{name}.safetensors") for name in names]
    records = evaluate_to_records(*model_paths, "--data", cube_path)
    assert [record["method"] for record in records] == ["Bicubic", "a/seed0", "b/seed0", "seed1", "b/Bicubic"]


def test_evaluate_rejects_invalid_arguments(model_path, cube_path, tmp_path):
    corner_path = save_checkpoint(tmp_path / "corner.safetensors", provenance={"degradation": CORNER_DEGRADATION})
    box_path = save_checkpoint(tmp_path / "box.safetensors", provenance={"degradation": {"type": "box"}}, in_chans=9)
    for arguments, message in [
        ([corner_path, box_path], "different degradations"),
        ([box_path], "cube has 5 bands, but box was trained on 9"),
        ([model_path, "--blur", "gaussian,sigm=1"], "Did you mean 'sigma'"),
        ([model_path, "--format", "latx"], "Did you mean 'latex'"),
        ([model_path, "-o", cube_path], r"--output must end in one of .*, got .*cube\.npy"),
        ([model_path, "--data-range", 0], "--data-range must be positive and finite, got 0"),
        ([model_path, "--data-range", 1, "--convention", "paper"], "applies only to --convention standard"),
    ]:
        with pytest.raises(InputError, match=message):
            run_evaluate(*arguments, "--data", cube_path)


def downsample_cube(scene):
    image = torch.tensor(scene).permute(2, 0, 1)[None]
    return F.interpolate(image, scale_factor=0.25, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()


def compute_mean_psnr(prediction, scene):
    band_errors = np.square(prediction.astype(np.float64) - scene).mean((0, 1))
    return np.mean(10 * np.log10(float(scene.max()) ** 2 / band_errors))


@pytest.mark.parametrize("constant", [-30000, 50000])
def test_evaluate_peak_excludes_constant_bands_and_trimmed_pixels(model_path, tmp_path, constant):
    scene = make_scene(rows=34)
    scene[32:] = 20000
    path = save_cube(tmp_path / "a.npy", np.dstack([scene, np.full((34, 40), constant, np.float32)]))
    bicubic_record, _ = evaluate_to_records(model_path, "--data", path, "--band-axis", 2)
    assert bicubic_record["data_range"] == scene[:32].max()


def test_evaluate_nodata_option_equals_declared_nodata(model_path, tmp_path):
    scene = make_scene()
    scene[:10] = 7
    np.savez(tmp_path / "a.npz", cube=scene, nodata=7)
    actual = evaluate_to_records(model_path, "--data", save_cube(tmp_path / "a.npy", scene), "--nodata", 7)
    assert actual == evaluate_to_records(model_path, "--data", tmp_path / "a.npz")


@pytest.mark.parametrize("is_conditioned", [False, True])
def test_evaluate_scores_output_of_super_resolve(tmp_path, is_conditioned):
    model_path = save_checkpoint(tmp_path / "model.safetensors", subspace={"blur_conditioning": is_conditioned})
    scene = np.maximum(make_scene() - 2000, 0)  # the output undershoots zero unless it is corrected
    arguments = [model_path, "--data", save_cube(tmp_path / "cube.npy", scene)]
    actual_psnr = []
    for corrections, flags in [(True, []), (False, ["--no-corrections"])]:
        blur = "bicubic" if is_conditioned else None
        prediction = super_resolve(Cube(downsample_cube(scene)), model_path, blur=blur, corrections=corrections)
        actual_psnr.append(evaluate_to_records(*arguments, *flags)[1]["psnr"])
        assert actual_psnr[-1] == pytest.approx(compute_mean_psnr(prediction.data, scene), abs=1e-3)
    assert actual_psnr[0] != actual_psnr[1]


def test_evaluate_scores_unshifted_network_output_for_corner_phase(tmp_path):
    point_sampling = {"type": "gaussian", "sigma": 0.05, "phase": "corner"}
    model_path = save_checkpoint(tmp_path / "model.safetensors", provenance={"degradation": point_sampling})
    scene = make_scene()
    with torch.no_grad():
        prediction = load_model(model_path)(torch.tensor(scene[::4, ::4]).permute(2, 0, 1)[None])
    *_, record = evaluate_to_records(model_path, "--data", save_cube(tmp_path / "cube.npy", scene))
    assert record["psnr"] == pytest.approx(compute_mean_psnr(prediction[0].permute(1, 2, 0).numpy(), scene), abs=1e-3)


def test_evaluate_notes_degradation_that_conditioned_model_does_not_support(cube_path, tmp_path):
    model_path = save_checkpoint(tmp_path / "custom.safetensors", subspace={"blur_conditioning": True})
    arguments = [model_path, "--data", cube_path, "--blur"]
    assert "custom does not support gaussian blur, fwhm 3.0" in run_evaluate(*arguments, "gaussian,fwhm=3")
    assert "does not support" not in run_evaluate(*arguments, "gaussian,fwhm=1")


def test_evaluate_scores_each_scene_once(model_path, tmp_path):
    dataset = tmp_path / "dataset"
    for directory in ("HR", "LR"):
        (dataset / directory).mkdir(parents=True)
    for seed, name in enumerate(["a.npy", "b.npy"]):
        scene = make_scene(seed, 64, 64)
        save_cube(dataset / "HR" / name, scene)
        save_cube(dataset / "LR" / name, downsample_cube(scene))
    expected = evaluate_to_records(model_path, "--data", dataset / "HR")
    duplicate_path = save_cube(tmp_path / "duplicate.npy", scene[::-1])
    arguments = [model_path, "--data", dataset / "LR", dataset / "HR", duplicate_path, "--band-axis", 2]
    assert evaluate_to_records(*arguments) == expected
    assert f"{duplicate_path} is skipped as a copy of {dataset / 'HR' / 'b.npy'}" in run_evaluate(*arguments)
    assert evaluate_to_records(*arguments, "--allow-duplicates")[-1]["pixels"] == "5 scenes"


def test_evaluate_matches_train_despite_copy_and_nodata_of_run(tmp_path):
    scene = make_scene()
    scene[:, :3] = 7
    training_path = save_cube(tmp_path / "cube.npy", scene)
    recipe = read_recipe(write_yaml(tmp_path / "tiny.yaml", TINY_RECIPE), {"data": {"nodata": 7}})
    test_scores = train(recipe, training_path, tmp_path / "run", device="cpu")

    copy_path = save_cube(tmp_path / "copy.npy", scene[::-1])
    _, record = evaluate_to_records(tmp_path / "run", "--data", copy_path, training_path)
    assert (record["scene"], record["pixels"]) == ("cube", "test region [48:64, 0:40]")
    assert record["psnr"] == pytest.approx(test_scores["psnr"])
    assert evaluate_to_records(tmp_path / "run", "--data", training_path, "--nodata", 8)[0]["pixels"] != "whole"

    with pytest.raises(InputError, match="--output must not be a file of the training run"):
        run_evaluate(tmp_path / "run", "--data", training_path, "-o", tmp_path / "run" / "scores.json")


def test_evaluate_labels_cubes_with_same_directory_and_file_name_uniquely(model_path, tmp_path):
    paths = [tmp_path / name / "data" / "cube.npy" for name in ("a", "b")]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        save_cube(path, make_scene(seed))
    records = evaluate_to_records(model_path, "--data", *paths)
    assert [record["scene"] for record in records[::2]] == ["a/data/cube.npy", "b/data/cube.npy", "Mean"]


def test_evaluate_does_not_replace_input_with_report(model_path, tmp_path):
    write_cube(tmp_path / "scene.hdr", Cube(make_scene()))
    data_path = (tmp_path / "scene.img").rename(tmp_path / "scene.csv")
    original_bytes = data_path.read_bytes()
    for output_path, message in [
        (data_path, "must not be a file of the input"),
        (tmp_path / "missing" / ".." / "scene.csv", "through a directory that does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            run_evaluate(model_path, "--data", data_path, "-o", output_path)
    assert data_path.read_bytes() == original_bytes


def test_evaluate_replaces_only_its_own_figures(model_path, cube_path, tmp_path):
    arguments = [model_path, "--data", cube_path, "--figures", tmp_path]
    run_evaluate(*arguments)
    run_evaluate(*arguments)
    Image.new("RGB", (2, 2)).save(tmp_path / "cube_x4_bands.png")
    with pytest.raises(InputError, match=r"cube_x4_bands\.png exists and is not an hsrblocks figure"):
        run_evaluate(*arguments)


def test_evaluate_does_not_add_figures_to_directory_of_band_images(model_path, tmp_path):
    directory = tmp_path / "bands"
    directory.mkdir()
    for index, band in enumerate(np.moveaxis(make_scene().astype(np.uint16), 2, 0)):
        Image.fromarray(band).save(directory / f"band_{index}.png")
    with pytest.raises(InputError, match="is part of the cube"):
        run_evaluate(model_path, "--data", directory, "--figures", directory)


@pytest.mark.skipif(sys.platform != "linux", reason="requires a file system that accepts any bytes in a name")
def test_evaluate_escapes_control_characters_and_invalid_bytes_in_scene_name(model_path, tmp_path):
    arguments = [model_path, "--data", save_cube(tmp_path / "a\x1b[2J\udcff.npy", make_scene())]
    for output_format in ("table", "markdown", "latex", "csv", "json"):
        assert run_evaluate(*arguments, "--format", output_format).replace("\n", "").isprintable()
    assert r"a\x1b[2J\xff" in run_evaluate(*arguments, "--figures", tmp_path, "-o", tmp_path / "scores.csv")
    assert r"a\x1b[2J\xff" in (tmp_path / "scores.csv").read_text("utf-8")


@pytest.mark.parametrize(("fill_values", "flags"), [([-9999], []), ([-9999, 65535], ["--nodata", -9999])])
def test_evaluate_recognizes_training_cube_whose_checksum_includes_fill_values(tmp_path, fill_values, flags):
    scene = make_scene()
    scene[:, : len(fill_values)] = np.array(fill_values)[:, None]
    record = {"file": "cube.npy", "shape": scene.shape, "region": [0, 0, 64, 40], "crc32": zlib.crc32(scene.tobytes())}
    provenance = {"data": {"training": [record], "validation": []}}
    model_path = save_checkpoint(tmp_path / "model.safetensors", provenance=provenance)
    with pytest.raises(InputError, match="no held-out pixels"):
        run_evaluate(model_path, "--data", save_cube(tmp_path / "cube.npy", scene), "--band-axis", 2, *flags)
