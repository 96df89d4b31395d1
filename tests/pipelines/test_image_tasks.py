"""The tasks on images, against transformers' pipelines and Pillow."""

import io
import json

import numpy as np
import pytest
import stand_ins
import torch
import transformers as hf
from PIL import Image
from references import assert_same, compare, picture
from tiny_models import DETECTORS
from transformers import image_transforms
from transformers.models.yolos.image_processing_pil_yolos import get_size_with_aspect_ratio_yolos

import delegate
from delegate.cli import main
from delegate.export import export_pipeline
from delegate.export.pipelines.images import Preprocessing
from delegate.export.pretrained import Pretrained
from delegate.pipelines.images import Geometry
from delegate.pipelines.resampling import resized_size


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    stand_ins.save_image_classifier(folder)
    export_pipeline(folder, fallback=False).save(folder / "model.pte")
    return delegate.pipeline(folder / "model.pte"), folder


def test_images_are_classified(classifier):
    assert classifier[0].task == "image-classification"
    compare(*classifier)
    compare(*classifier, picture(1, 1), top_k=99, function_to_apply="none")


def test_files_as_people_save_them(classifier, tmp_path):
    image, paths = picture(37, 52), []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image.save(path := tmp_path / f"{orientation}.jpg", exif=exif)
        paths.append(str(path))
    image.putalpha(picture(37, 52, 1).convert("L"))
    formats = {"RGBA": "png", "LA": "png", "P": "gif", "1": "bmp", "CMYK": "jpg", "F": "tif"}
    for mode, suffix in formats.items():
        image.convert(mode).save(path := tmp_path / f"{mode}.{suffix}")
        paths.append(str(path))
    compare(*classifier, paths)

    pipe, path = classifier[0], tmp_path / "RGBA.png"
    forms = [path.read_bytes(), io.BytesIO(path.read_bytes()), image, np.asarray(image)]
    assert_same([pipe(form) for form in forms], [pipe(path)] * len(forms))


@pytest.mark.parametrize("resample", range(4))
def test_resizing_gives_pillow_s_bytes(classifier, resample):
    random, program = np.random.default_rng(resample), classifier[0].program
    sizes = [*random.integers(1, 90, (12, 4)).tolist(), [60, 90, 40, 60], [7, 900, 7, 5]]
    for height, width, new_height, new_width in [*sizes, [900, 7, 5, 9], [500, 12, 20, 20]]:
        image = random.integers(256, size=(height, width, 3), dtype=np.uint8)
        geometry = Geometry({"height": new_height, "width": new_width}, {}, resample)
        found = geometry.resize(image, lambda x: delegate.run(program, x, "resize")[0])
        expected = Image.fromarray(image).resize((new_width, new_height), resample)
        np.testing.assert_array_equal(found, expected, str((image.shape, expected.size)))


def test_sizes_round_as_in_transformers():
    for height, width, short, more in np.random.default_rng(0).integers(1, 60, (5000, 4)).tolist():
        size, shape = {"shortest_edge": short, "longest_edge": short + more}, (height, width)
        expected = image_transforms.get_size_with_aspect_ratio(shape, short, short + more)
        assert resized_size(*shape, size) == expected
        expected = get_size_with_aspect_ratio_yolos(shape, short, short + more)
        assert resized_size(*shape, size | {"multiple": 16}) == expected


def test_objects_are_detected_and_forward_keeps_its_inputs(tmp_path):
    DETECTORS["padded"](tmp_path)
    pipe = delegate.pipeline(export_pipeline(tmp_path, fallback=False))
    compare(pipe, tmp_path, [picture(45, 70), picture(131, 53)], threshold=0.05)
    assert pipe(picture(20, 30), threshold=1) == []
    assert [item.name for item in pipe.program._method("forward").inputs] == ["pixel_values"]


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda: hf.ViTImageProcessorPil(resample=Image.HAMMING), "resample=5"),
        (lambda: hf.PerceiverImageProcessorPil(size=16, crop_size=20), "PerceiverImageProcessor"),
    ],
)
def test_a_processor_that_is_lacking_is_named(tmp_path, processor, message):
    hf.ViTConfig().save_pretrained(tmp_path)
    processor().save_pretrained(tmp_path)
    with pytest.raises(delegate.UnsupportedError, match=message):
        Preprocessing(Pretrained(str(tmp_path)))


def encoded(image):
    image.save(content := io.BytesIO(), "png")
    return content.getvalue()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "empty, or in no image format"),
        (lambda: encoded(picture(40, 40))[:999], "truncated"),
        (lambda: encoded(Image.new("1", (9000, 9000))), "is 9000 x 9000"),
        (lambda: Image.new("RGB", (0, 4)), "is 0 x 4"),
        (lambda: "absent.png", "absent.png cannot be read as an image: No such file"),
        (lambda: np.zeros((3, 8, 8), np.float32), "expected uint8"),
        (lambda: [picture(4, 4), 7], "image 1: expected a path"),
        (lambda: [], "the list is empty"),
    ],
)
def test_bad_input(classifier, make, message):
    with pytest.raises(delegate.InputError, match=message):
        classifier[0](make())


def test_the_command_line_answers(classifier, tmp_path, capsys):
    pipe, folder = classifier
    picture(30, 20).save(path := tmp_path / "a=b.png")
    assert main(["run", str(folder / "model.pte"), str(path)]) == 0
    assert capsys.readouterr().out.split()[1::2] == [item["label"] for item in pipe(path)]
    assert main(["run", str(folder / "model.pte"), str(path), "--json"]) == 0
    assert_same(json.loads(capsys.readouterr().out)["results"], [pipe(path)])


def test_a_timm_checkpoint_says_what_to_install(tmp_path, monkeypatch):
    backends = hf.utils.import_utils.BACKENDS_MAPPING
    monkeypatch.setitem(backends, "timm", (lambda: False, backends["timm"][1]))
    config = {"model_type": "timm_wrapper", "architecture": "resnet18"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModuleNotFoundError, match=r"needs timm: .*`pip install timm`$"):
        export_pipeline(tmp_path)
