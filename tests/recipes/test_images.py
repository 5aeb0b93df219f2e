"""Folders of images, and the examples that use the recipes."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import graphc as gc
from graphc.frontend.model import definition_of
from graphc.quantization.batches import calibration_batches
from tests.helpers import assert_same, cli, run_stock

SOURCE = "model net[N](image: f32[N, 3, 4, 6]) -> logits { return image |> flatten() |> linear(2) }"
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


@pytest.fixture
def step(folder, quick_compiler):
    Path("net.dsl").write_text(SOURCE)
    return gc.compile(gc.load("net.dsl"), "cpu", train=gc.Train())


def only_batch(step, images, **options):
    seen = []
    gc.fit(step, images, shuffle=False, measures={"m": lambda batch, _: seen.append(batch) or 0}, **options)
    (batch,) = seen
    return batch


def test_floats_and_16_bits_keep_their_precision(step):
    grey = np.linspace(0, 1, 24, dtype=np.float32).reshape(4, 6) ** 4
    save("data/a/0.tiff", grey), save("data/b/1.png", np.rint(grey * 65535).astype(np.uint16))
    np.testing.assert_allclose(
        only_batch(step, gc.ImageFolder("data"))["image"], np.tile(grey, (2, 3, 1, 1)), atol=1e-5
    )
    for wrong in grey * 3000, grey - 0.5, (grey * 1e6).astype(np.int32):
        save("data/a/0.tiff", wrong)
        with pytest.raises(gc.GraphcError, match=r"0\.tiff: its values run from"):
            only_batch(step, gc.ImageFolder("data"))


def test_a_new_folder_leaves_the_other_classes_their_numbers(folder, quick_compiler):
    Path("net.dsl").write_text(SOURCE.replace("linear(2)", "linear(3)"))
    first, second = (gc.compile(gc.load("net.dsl"), "cpu", train=gc.Train()) for _ in range(2))
    save("data/cat/0.png", PIXELS), save("data/dog/0.png", PIXELS)
    gc.fit(first, gc.ImageFolder("data"), checkpoint="ck", shuffle=False)
    save("data/ant/0.png", PIXELS)
    with pytest.raises(gc.GraphcError, match="trained on the classes cat, dog"):
        gc.fit(second, gc.ImageFolder("data", classes=["ant", "cat", "dog"]), 2, checkpoint="ck", resume=True)
    images = gc.ImageFolder("data")
    assert only_batch(second, images, epochs=2, checkpoint="ck", resume=True)["label"].tolist() == [2, 0, 1]
    assert images.classes == ["cat", "dog", "ant"]
    started = gc.compile(gc.load("net.dsl", weights="ck"), "cpu", train=gc.Train())
    (filled := gc.compile(gc.load("net.dsl"), "cpu", train=gc.Train())).load_state_dict("ck")
    for step in first, started, filled:
        assert only_batch(step, gc.ImageFolder("data"))["label"].tolist() == [2, 0, 1]


def test_files_as_people_save_them(step):
    grey, turned = PIXELS[..., 0], Image.Exif()
    turned[0x0112] = 6  # to be shown a quarter turn clockwise
    save("data/cat/0.png", PIXELS)
    save("data/cat/1.png", np.dstack([PIXELS, grey]))
    save("data/cat/inner/2.PNG", np.rot90(PIXELS), exif=turned)
    save("data/dog/3.png", grey)
    save("data/dog/4.tif", grey.astype(np.uint16) * 257)
    save("data/dog/5.JPG", np.full((40, 90, 3), 100, np.uint8), format="JPEG")
    save("data/.cache/6.png", PIXELS)
    for stray in "data/.DS_Store", "data/dog/._3.png", "data/dog/Thumbs.db", "data/notes.txt":
        Path(stray).write_text("no image")
    batch = only_batch(step, gc.ImageFolder("data", mean=0.5, std=[1, 2, 1]))
    expected = np.stack([*[PIXELS] * 3, *[np.dstack([grey] * 3)] * 2, np.full_like(PIXELS, 100)]) / 255
    np.testing.assert_allclose(batch["image"].transpose(0, 2, 3, 1), (expected - 0.5) / [1, 2, 1], atol=1e-6)
    assert batch["label"].tolist() == [0, 0, 0, 1, 1, 1]


def test_an_unreadable_image_is_named_or_skipped(step, capsys):
    save("data/a/0.png", PIXELS), save("data/b/1.png", PIXELS), save("data/b/cut.jpg", np.tile(PIXELS, (30, 30, 1)))
    Path("data/b/cut.jpg").write_bytes(Path("data/b/cut.jpg").read_bytes()[:2000])
    result = cli(capsys, "train", "net.dsl", "--images", "data")
    assert (
        result.status == 1
        and "cannot read the image data/b/cut.jpg" in result.err
        and "--skip-unreadable" in result.err
    )
    result = cli(capsys, "train", "net.dsl", "--images", "data", "--skip-unreadable", "--epochs", "2", "--flip")
    assert result.status == 0 and result.err.count("cut.jpg") == 1
    save("data/c/2.png", PIXELS)
    with pytest.raises(gc.GraphcError, match="has 3 classes, but the model scores 2"):
        gc.fit(step, gc.ImageFolder("data"))


def test_shuffling_and_augmentation_repeat_under_a_seed_and_across_a_resume(step):
    for number in range(9):
        save(f"data/{number % 2}/{number}.png", np.random.default_rng(number).integers(0, 256, (9, 9, 3), np.uint8))

    def weights(seed, *runs, **augmentation):
        for options in runs or [{}]:
            fresh = gc.compile(gc.load("net.dsl"), "cpu", train=gc.Train())
            gc.fit(
                fresh, gc.ImageFolder("data", **augmentation), 2, 2, seed=seed, checkpoint="run.safetensors", **options
            )
        return fresh.state_dict()

    first = weights(1, crop=0.7, flip=True)
    assert_same(weights(1, {"max_steps": 7}, {"resume": True}, crop=0.7, flip=True), first)
    for other in weights(2, crop=0.7, flip=True), weights(1, crop=0.7):
        assert not np.array_equal(other["linear_0.weight"], first["linear_0.weight"])


@pytest.mark.peers
def test_the_example_of_transfer(folder):
    from skimage import data

    from examples import transfer

    for name, photo in ("cat", data.chelsea()), ("cup", data.coffee()):
        for number, left in enumerate(range(0, 120, 20)):
            save(f"{'train' if number % 3 else 'held_out'}/{name}/{number}.jpg", photo[:, left : left + 300])
    with pytest.warns(UserWarning, match="of another shape: fc"):
        history = transfer.main("train", "held_out", epochs=3, batch=4)
    assert history[-1]["eval_accuracy"] == 1 and history[-1]["loss"] < history[0]["loss"]
    image = gc.ImageFolder("held_out", crop=0.875, **transfer.IMAGENET).read(3, (3, 224, 224))
    assert run_stock("transfer.onnx", {"image": image[None]})["logits"].argmax() == 1


@pytest.mark.sweep
def test_the_example_of_segmentation():
    from examples import segment

    assert segment.main()[-1]["eval_iou"] > 0.8


@pytest.mark.sweep
@pytest.mark.usefixtures("quick_compiler")
def test_the_example_of_a_gan():
    from examples import gan

    points = gan.main(2000)
    assert points.mean(0) == pytest.approx(gan.CENTRE, abs=0.2) and points.std(0) == pytest.approx(
        [gan.SPREAD] * 2, abs=0.2
    )


@pytest.mark.parametrize(("count", "rows"), [(3, [3]), (11, [8, 3])])
def test_calibration_reads_every_readable_image(count, rows, folder):
    Path("net.dsl").write_text(SOURCE)
    for number in range(count):
        save(f"data/a/{number}.png", PIXELS)
    Path("data/a/bad.png").write_bytes(b"no image")
    batches = calibration_batches(definition_of(gc.load("net.dsl")), gc.ImageFolder("data", skip_unreadable=True), {})
    assert [len(batch["image"]) for batch in batches] == rows
