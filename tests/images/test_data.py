"""Images in the data: their forms, files as people have them, and the bad ones."""

import base64
import datetime
import io
import json

import numpy as np
import pyarrow as pa
import pytest
from PIL import ExifTags, Image
from pyarrow import parquet

from data.errors import BadExample, DataError
from data.images import files
from data.images.marks import is_image
from tests.buckets import on_stores
from tests.images.support import chat, picture
from tests.train.support import ARCHITECTURE, write_lines
from train.config.load import load_config
from train.inputs.architecture import open_source
from train.inputs.prepare import prepare_inputs
from train.inputs.records import as_file


def saved(image, kind="PNG", **how):
    content = io.BytesIO()
    image.save(content, kind, **how)
    return content.getvalue()


def url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


@pytest.fixture
def prepare(settings, tmp_path):
    (tmp_path / "pictures").mkdir()
    for number in range(3):
        picture(number).save(tmp_path / f"pictures/{number}.png")

    def prepare(data, family="idefics3", **changes):
        path = write_lines(tmp_path / "data.jsonl", data) if isinstance(data, list) else str(data)
        config = load_config(settings(family, data={"train": path}), changes)
        return prepare_inputs(config, *open_source(config), datetime.date.today(), False)

    return prepare


def sequences(inputs):
    return [(ids.tolist(), targets.tolist()) for ids, targets in inputs.corpus.train]


def asking(*paths, prompt="<image>What?"):
    return [{"prompt": prompt, "completion": "That.", "images": each} for each in paths]


def test_every_form_gives_the_same_example(prepare, tmp_path):
    path, content = "pictures/0.png", (tmp_path / "pictures/0.png").read_bytes()
    answer, text = {"role": "assistant", "content": "That."}, {"type": "text", "text": "What?"}

    def with_part(part, **columns):
        return {"messages": [{"role": "user", "content": [part, text]}, answer], **columns}

    [expected] = sequences(prepare(asking(path)))
    records = [
        *asking(
            [path],
            json.dumps([path]),
            str(tmp_path / path),
            "pictures\\0.png",
            f" ./{path}",
            url(content),
            {"path": path},
        ),
        *asking(path, prompt="What?"),
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "That."}],
            "Image": path,
        },
        with_part({"type": "image"}, images=[path]),
        with_part({"type": "image", "text": None}, image=path),
        *(with_part({"type": "image", key: path}) for key in ("image", "path", "url", "value")),
        with_part({"type": "image_url", "image_url": {"url": url(content), "detail": "low"}}),
        with_part({"type": "image", "source": {"type": "base64", "data": base64.b64encode(content).decode()}}),
        {"messages": json.dumps(with_part({"type": "image", "path": path})["messages"])},
    ]
    assert sequences(prepare(records)) == [expected] * len(records)
    parquet.write_table(pa.Table.from_pylist(asking({"bytes": content, "path": "gone.png"})), tmp_path / "data.parquet")
    assert sequences(prepare(tmp_path / "data.parquet")) == [expected]
    (tmp_path / "data.csv").write_text(f"Photo;Question;Answer\n{path};What?;That.\n")
    assert sequences(prepare(tmp_path / "data.csv", **{"data.fields": {"images": "photo"}})) == [expected]


def test_records_in_memory_take_pillows_images_and_paths_from_the_working_folder(prepare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = prepare(
        as_file(
            [*asking(picture(1), "pictures/1.png"), {"messages": chat(picture(1), answer="So.")}], tmp_path / "cache"
        )
    )
    assert len(inputs.corpus.train) == 3
    for digest in inputs.tokenizer.images.images:
        assert np.array_equal(inputs.tokenizer.images.decode(digest), picture(1))


def test_a_photograph_in_memory_may_be_larger_than_a_line_of_json(prepare, tmp_path):
    inputs = prepare(as_file(asking(picture(0, 2000, 1500)), tmp_path / "cache"))
    assert [each[1:] for each in inputs.tokenizer.images.images.values()] == [(2000, 1500)]


@on_stores("gs", pytest.param("s3", marks=pytest.mark.ci))
def test_paths_are_relative_to_a_data_file_in_a_bucket(prepare, tmp_path, bucket):
    from etils import epath

    epath.Path(bucket, "pictures/0.png").write_bytes((tmp_path / "pictures/0.png").read_bytes())
    inputs = prepare(write_lines(f"{bucket}/lists/data.jsonl", asking("../pictures/0.png")))
    assert sequences(inputs) == sequences(prepare(asking("pictures/0.png")))
    assert np.array_equal(inputs.tokenizer.images.decode(*inputs.tokenizer.images.images), picture(0))
    with pytest.raises(DataError, match="does not exist"):
        prepare(write_lines(f"{bucket}/other.jsonl", asking("gone.png")))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_a_photograph_is_turned_as_its_camera_says(kind, orientation):
    turns = {1: None, 3: Image.ROTATE_180, 6: Image.ROTATE_90, 7: Image.TRANSVERSE}
    upright, exif = picture(0).resize((80, 40), Image.BICUBIC), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    how = {"quality": 98} if kind in ("JPEG", "WEBP") else {}
    content = saved(upright.transpose(turns[orientation]) if orientation > 1 else upright, kind, exif=exif, **how)
    assert files.read_header(content)[1:] == (80, 40)
    assert np.abs(np.asarray(files.decode(content), int) - upright).mean() < 8


def test_other_colour_modes_look_as_they_do_in_a_viewer():
    grey = picture(0).convert("L")
    clear = picture(0).convert("RGBA")
    clear.putalpha(0)
    for content, expected in [
        (saved(picture(0).convert("CMYK"), "TIFF"), picture(0)),
        (saved(grey), grey.convert("RGB")),
        (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey.convert("RGB")),
        (saved(clear), Image.new("RGB", clear.size, "white")),
        (saved(Image.new("P", (5, 4)), "GIF", transparency=0), Image.new("RGB", (5, 4), "white")),
    ]:
        assert np.array_equal(files.decode(content), expected)


def test_preparing_decodes_no_whole_jpeg_or_png(monkeypatch):
    contents = [saved(picture(0), kind) for kind in ("JPEG", "PNG")]
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("it was decoded"))
    assert [files.read_header(each)[1:] for each in contents] == [(37, 23)] * 2


def test_an_edit_in_the_middle_of_an_uncompressed_file_changes_its_digest():
    images = [Image.new("RGB", (400, 400), "white") for _ in range(2)]
    images[1].putpixel((200, 200), (0, 0, 0))
    assert len({files.read_header(saved(each, "BMP")).digest for each in images}) == 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP"])
def test_a_file_that_is_cut_anywhere_is_refused_or_still_decodes(kind):
    content = saved(picture(0), kind)
    for end in np.random.default_rng(0).integers(0, len(content), 40):
        try:
            header = files.read_header(content[:end])
        except BadExample:
            continue
        assert files.decode(content[:end]).size == header[1:]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (asking("gone.png"), "gone.png does not exist"),
        (asking("pictures"), "pictures does not exist"),
        (asking("data.jsonl"), "is damaged, or none of JPEG"),
        (asking(url(saved(picture(0), "JPEG")[:-200])), "is damaged"),
        (asking(url(saved(Image.new("1", (9000, 9000))))), "over 80,000,000 pixels"),
        (asking("http://127.0.0.1:9/a.png"), "no address in the data ever is"),
        (asking({"file_name": "pictures/0.png"}), "is given as 'file_name'"),
        (asking(url(saved(Image.new("F", (4, 4)), "TIFF"))), "32 bits to a pixel"),
        (asking(7), "an image is a path"),
        (asking(["pictures/0.png"] * 2), "1 place for an image, and 2 images"),
        (asking(None), "has <image> but no image"),
        ([{"prompt": "<image>", "completion": "<image>", "image": "pictures/0.png"}], "spells <image>"),
    ],
)
def test_a_bad_image_is_a_bad_example_with_its_line(record, message, prepare):
    records = asking("pictures/0.png") * 5 + record
    with pytest.raises(DataError, match=f"data.jsonl:6: .*{message}"):
        prepare(records)
    assert len(prepare(records, **{"data.on_error": "skip"}).corpus.skipped) == 1


@pytest.mark.parametrize(
    ("table", "remedy", "changes"),
    [
        ("Photo,Question,Answer\npictures/0.png,What?,That.", "{images: Photo}", {"data.fields": {"images": "Photo"}}),
        (
            "image,text\npictures/0.png,A blur.",
            "{images: image, response: text} and data.format: {prompt: Describe it.}",
            {"data.fields": {"images": "image", "response": "text"}, "data.format": {"prompt": "Describe it."}},
        ),
    ],
)
def test_a_model_that_sees_is_not_trained_blind_beside_a_column_of_images(table, remedy, changes, prepare, tmp_path):
    (tmp_path / "data.csv").write_text(table)
    with pytest.raises(DataError) as refusal:
        prepare(tmp_path / "data.csv")
    assert f"data.fields: {remedy}" in str(refusal.value)
    assert prepare(tmp_path / "data.csv", **changes).vision


def test_ignoring_one_column_leaves_another_and_a_home_folder_is_found(prepare, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_lines(tmp_path / "two.jsonl", [asking("pictures/0.png")[0] | {"image_path": "gone.png"}])
    assert prepare("~/two.jsonl", **{"data.ignore": ["image_path"]}).vision


def test_a_text_with_no_template_has_its_images_too(prepare):
    tokenizer = prepare(asking("pictures/0.png")).tokenizer
    text = f"<image:{next(iter(tokenizer.images.images))}>What?"
    assert is_image(np.array(tokenizer.encode_as_text(text))).sum() == 20


def test_a_model_that_is_given_no_images_refuses_them_by_name(prepare, tmp_path):
    from tests.model.families.support import save

    save("mistral3", tmp_path / "blind")
    with pytest.raises(DataError, match=r"data.jsonl:1: .* the family mistral3"):
        prepare(asking("pictures/0.png"), **{"model.source": str(tmp_path / "blind")})
    blind = {"model": {"architecture": ARCHITECTURE}, "tokenizer.source": "bytes", "model.source": None}
    assert not prepare(asking("pictures/0.png"), **blind, **{"data.ignore": ["images"]}).vision


def test_examples_that_differ_only_in_their_image_are_no_copies_and_a_change_is_noticed(prepare, tmp_path):
    records = asking(*(f"pictures/{number}.png" for number in range(3)))
    first = prepare(records, **{"data.eval": 0.3}).corpus
    assert (len(first.train), len(first.eval)) == (2, 1)
    assert prepare(records, **{"data.eval": 0.3}).corpus.fingerprint == first.fingerprint
    picture(7).save(tmp_path / "pictures/1.png")
    assert prepare(records, **{"data.eval": 0.3}).corpus.fingerprint != first.fingerprint


@pytest.mark.parametrize("rule", ["truncate", "split"])
def test_no_image_is_cut_or_trained(rule, prepare):
    records, options = asking("pictures/0.png") + asking(None, prompt="No.") * 9, {"data.max_dropped": 1}
    [(whole, _), *_] = prepare(records).corpus.train
    for limit in range(4, len(whole) + 1, 3):
        corpus = prepare(
            records, **options | {"data.max_length": limit, "data.too_long": rule, "data.loss_on": "all"}
        ).corpus
        for ids, targets in corpus.train:
            assert is_image(ids).sum() in (0, is_image(whole).sum()) and not targets[is_image(ids)].any()


@pytest.mark.parametrize(("family", "tokens"), [("qwen3_5", 15), ("idefics3", 20), ("gemma3", 25)])
def test_the_limit_on_tokens_holds_where_the_size_can_vary(family, tokens, prepare):
    [(ids, _)] = prepare(asking(url(saved(picture(0, 300, 190)))), family, **{"images.max_tokens": 16}).corpus.train
    assert is_image(ids).sum() == tokens
