"""Folders of images, as cameras, editors and archives leave them."""

import io
import pickle
import re
import shutil
import sys
import uuid

import fsspec
import numpy as np
import pytest
from PIL import Image, ImageOps

import locograd as lg
from locograd._io.common.folder import Folder
from locograd._io.images import listing, reading
from tests.support import assert_same

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = PIXELS[..., 0]


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def numbered(folder, names):
    """Each image has its position in `names` as its colour."""
    for number, name in enumerate(names):
        save(folder / name, np.full((2, 2, 3), number, np.uint8))


def numbers(images):
    return images[:, 0, 0, 0].tolist()


def only_image(folder, size=(4, 6), **options):
    return lg.from_images(folder, size, **options)[0].compute()[0].transpose(1, 2, 0)


def test_classes_and_files_are_sorted_and_the_rest_is_left_out(tmp_path):
    wanted = ["Zebra/1.png", "cat/10.PNG", "cat/2.Bmp", "cat/z.tiff", "cat/more/0.png", "é [x]/ü.png"]
    numbered(tmp_path, [*wanted, "top.png", "cat/.hidden.png", "cat/.ipynb_checkpoints/1.png", ".git/1.png"])
    numbered(tmp_path, ["__MACOSX/cat/1.png"])
    for name in ("cat/Thumbs.db", "cat/._2.png", "cat/notes.txt"):
        (tmp_path / name).write_text("no image")
    (tmp_path / "empty").mkdir()
    images, labels, names = lg.from_images(tmp_path, (3, 5))
    assert names == ["Zebra", "cat", "empty", "é [x]"]
    assert_same(labels, [0, 1, 1, 1, 1, 3])
    assert_same(images, np.broadcast_to(np.arange(6, dtype=np.uint8)[:, None, None, None], (6, 3, 3, 5)))


def test_links_are_followed_but_not_in_circles(tmp_path):
    numbered(tmp_path, ["all/cat/0.png", "all/1.png"])
    (tmp_path / "some").mkdir()
    (tmp_path / "some" / "cat").symlink_to(tmp_path / "all" / "cat")
    (tmp_path / "all" / "cat" / "1.png").symlink_to(tmp_path / "all" / "1.png")
    (tmp_path / "all" / "cat" / "again").symlink_to(tmp_path / "all" / "cat")
    assert numbers(lg.from_images(tmp_path / "some", 1)[0]) == [0, 1]
    (tmp_path / "all" / "1.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"cat/1\.png"):
        lg.from_images(tmp_path / "some", 1)


@pytest.mark.parametrize("is_url", [False, True])
def test_a_glob_chooses_class_folders_or_files(tmp_path, is_url):
    numbered(tmp_path, ["a/cat/0.png", "a/cat/1.bmp", "a/cats/2.png", "b/cat/3.png", "a/cat/.4.png"])
    root = f"memory://{uuid.uuid4().hex}" if is_url else tmp_path
    if is_url:
        fsspec.filesystem("memory").put(f"{tmp_path}/", root, recursive=True)
    for path, rows, classes in [
        ("a", [0, 1, 2], [0, 0, 1]),
        ("*/*", [0, 1, 3, 2], [0, 0, 0, 1]),
        ("a/*/*.png", [0, 2], [0, 1]),
        ("**/*.png", [0, 3, 2], [0, 0, 1]),
    ]:
        images, labels, names = lg.from_images(f"{root}/{path}", 1)
        assert (numbers(images), labels.tolist(), names) == (rows, classes, ["cat", "cats"])
    with pytest.raises(ValueError, match="the folder above it"):
        lg.from_images(f"{root}/**", 1)


def palette():
    image = Image.frombytes("P", (6, 4), bytes(range(24)))
    image.putpalette(PIXELS.tobytes())
    return image


def over_white(colours, alpha):
    return np.rint(colours * (alpha[..., None] / 255) + 255 - alpha[..., None])


ALPHA, DEEP = PIXELS[..., 2], GREY.astype(np.uint16) * 257
MODES = {
    "grey.png": (GREY, {}, GREY[..., None]),
    "bits.png": (GREY > 99, {}, 255 * (GREY[..., None] > 99)),
    "palette.png": (palette(), {}, PIXELS),
    "palette.gif": (palette(), {}, PIXELS),
    "clear palette.png": (
        palette(),
        {"transparency": 0},
        over_white(PIXELS, 255 * np.arange(24).clip(0, 1).reshape(4, 6)),
    ),
    "alpha.png": (np.dstack([PIXELS, ALPHA]), {}, over_white(PIXELS, ALPHA)),
    "grey alpha.png": (np.dstack([GREY, ALPHA]), {}, over_white(GREY[..., None], ALPHA)),
    "cmyk.tif": (Image.frombytes("CMYK", (6, 4), np.dstack([255 - PIXELS, 0 * GREY]).tobytes()), {}, PIXELS),
    "cmyk.jpg": (Image.new("CMYK", (6, 4), (255, 0, 255, 0)), {"quality": 100}, np.array([0, 255, 0])),
    "deep.png": (DEEP, {}, GREY[..., None]),
    "deep.pgm": (DEEP, {}, GREY[..., None]),
    "deep.tif": (DEEP.astype(">u2"), {}, GREY[..., None]),
    "really a png.jpg": (PIXELS, {"format": "PNG"}, PIXELS),
    "damaged exif.png": (PIXELS, {"exif": b"Exif\0\0garbage!"}, PIXELS),
    "lossless.webp": (PIXELS, {"lossless": True}, PIXELS),
}


@pytest.mark.parametrize("name", MODES)
def test_every_mode_becomes_rgb(tmp_path, name):
    image, options, expected = MODES[name]
    save(tmp_path / "a" / name, image, **options)
    assert_same(only_image(tmp_path), np.broadcast_to(expected, (4, 6, 3)).astype(np.uint8))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_images_are_turned_upright_before_they_are_resized(tmp_path, suffix):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        path = save(tmp_path / "a" / f"1.{suffix}", PIXELS, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
        assert upright.size == ((4, 6) if orientation > 4 else (6, 4))
        assert_same(only_image(tmp_path, (5, 3)), np.asarray(upright.resize((3, 5), Image.Resampling.BILINEAR)))


def test_crop_keeps_the_middle(tmp_path):
    save(tmp_path / "a" / "1.png", PIXELS)
    assert_same(only_image(tmp_path, 4, crop=True), PIXELS[:, 1:5])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.write_text("<html>Not found</html>"), "no known image format"),
        (lambda path: save(path, PIXELS, format="EPS"), "no known image format"),
        (lambda path: path.write_bytes(save(path, PIXELS).read_bytes()[:-20]), "truncated"),
        (lambda path: save(path, GREY.astype(np.float32), format="TIFF"), "no fixed range"),
    ],
)
def test_an_unreadable_image_is_named_with_its_row(tmp_path, damage, cause):
    numbered(tmp_path, ["a/0.png", "b/1.png", "b/2.jpg"])
    damage(tmp_path / "b" / "2.jpg")
    images = lg.from_images(tmp_path, 2)[0]
    with pytest.raises(lg.FormatError, match=rf"b/2\.jpg cannot be read: .*{cause}.* row 2 "):
        images.compute()


def test_an_image_that_may_not_be_read_is_named_with_its_row(tmp_path, monkeypatch):
    def denied(*arguments):
        raise PermissionError("Permission denied")

    numbered(tmp_path, ["a/0.png"])
    monkeypatch.setattr(Folder, "read", denied)
    with pytest.raises(lg.FormatError, match=r"0\.png cannot be read: Permission denied.* row 0 "):
        lg.from_images(tmp_path, 2)[0].compute()


def test_bad_arguments_are_refused(tmp_path, monkeypatch):
    numbered(tmp_path, ["a/0.png"])
    for size in (0, 2.5, (2, 2, 3), None):
        with pytest.raises(ValueError, match="size must be"):
            lg.from_images(tmp_path, size)
    with pytest.raises(FileNotFoundError, match="a folder for each class"):
        lg.from_images(tmp_path / "a", 2)
    with pytest.raises(FileNotFoundError, match=re.escape(str(tmp_path / "b"))):
        lg.from_images(tmp_path / "b", 2)
    with pytest.raises(ValueError, match="is a file"):
        lg.from_images(tmp_path / "a" / "0.png", 2)
    (tmp_path / "a" / "1.HEIC").touch()
    with pytest.raises(lg.FormatError, match=r"1\.HEIC .* convert it"):
        lg.from_images(tmp_path, 2)
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match=r"\[images\]"):
        lg.from_images(tmp_path, 2)


@pytest.mark.parametrize("change", ["a/00.png", "a/1.png", "A/0.png"])
def test_a_folder_that_changes_never_shifts_rows(tmp_path, anywhere, change):
    numbered(tmp_path, ["a/0.png", "a/1.png", "b/2.png"])
    images = lg.from_images(tmp_path, 1)[0]
    save(tmp_path / change, PIXELS)
    with pytest.raises(lg.FormatError, match="has changed since it was opened"):
        images.compute()


def test_an_image_that_changes_after_its_first_use_is_named(tmp_path):
    numbered(tmp_path, ["a/0.png", "a/1.png"])
    images = lg.from_images(tmp_path, 1)[0]
    assert numbers(images) == [0, 1]
    path = save(tmp_path / "a" / "1.png", PIXELS)
    with pytest.raises(lg.FormatError, match=r"1\.png cannot be read: it has changed"):
        images.compute()
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"1\.png"):
        images.compute()


def test_a_loader_pairs_each_image_with_its_label(tmp_path, anywhere, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_PARTS", 3)
    numbered(tmp_path, [f"{i // 6}/{i:02}.png" for i in range(42)])
    images, labels, _ = lg.from_images(tmp_path, 2)
    loader = lg.DataLoader(images[:, 0, 0, 0], labels, batch_size=16, shuffle=True)
    rows, classes = map(np.concatenate, zip(*(lg.compute(*batch) for batch in loader), strict=True))
    assert sorted(rows) == list(range(42)) != list(rows) and list(classes) == list(rows // 6)


def test_a_large_tensor_is_pickled_as_its_folder(tmp_path):
    numbered(tmp_path, ["a/0.png", "a/1.png"])
    pickled = pickle.dumps(lg.broadcast_to(lg.from_images(tmp_path, 8)[0], (1 << 20, 2, 3, 8, 8)))
    assert len(pickled) < 5000
    assert numbers(pickle.loads(pickled)[5]) == [0, 1]


@pytest.mark.parametrize("count", [1000, pytest.param(100_000, marks=pytest.mark.large)])
def test_only_what_is_used_is_decoded_or_listed_and_the_list_is_not_sent(tmp_path, monkeypatch, count):
    first = save(tmp_path / "0.png", PIXELS)
    for i in range(count):
        (folder := tmp_path / f"{i % (count // 5)}").mkdir(exist_ok=True)
        shutil.copyfile(first, folder / f"{uuid.uuid4()}.png")
    decoded, listed, decode, files = [], [], reading.decode, Folder.files
    monkeypatch.setattr(reading, "decode", lambda *given, **options: decoded.append(1) or decode(*given, **options))
    images, labels, _ = lg.from_images(tmp_path, 8)
    assert len(images) == count and not decoded
    assert len(pickle.dumps(images._node.inputs[0].payload)) < 4000
    monkeypatch.setattr(Folder, "files", lambda *given: listed.append(1) or files(*given))
    lg.compute(*next(iter(lg.DataLoader(images, labels, batch_size=8))))
    assert 8 <= len(decoded) <= 24 and len(listed) < count // 5 // 20
