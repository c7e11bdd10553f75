"""Images in rows: the layouts, the refusals, and what rewards get."""

import base64
import dataclasses
import io
import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from grpox.core.errors import UserError
from grpox.core.example import Completion
from grpox.data.examples import subset
from grpox.data.images.rows import with_images
from grpox.data.sources import load_examples
from grpox.rewards.reward_set import RewardSet
from grpox.rollouts import wording
from tests import requirements
from tests.images.support import image, pixels, prompts, user


def read(source, mode="show"):
    return with_images(load_examples(source), mode)


def png(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def jsonl(folder, *rows):
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def assert_shows(example, *seeds):
    np.testing.assert_array_equal([x.open() for x in example.images], list(map(pixels, seeds)))


@pytest.mark.parametrize(
    "value",
    [
        image(1),
        pixels(1),
        pixels(1) / 255,
        png(image(1)),
        {"bytes": png(image(1)), "path": "gone.png"},
        "data:image/png;base64," + base64.b64encode(png(image(1))).decode(),
    ],
    ids=["PIL", "uint8", "floats", "bytes", "struct", "base 64"],
)
def test_an_image_in_any_form_is_the_same_data(value):
    examples = read([{"question": "q", "image": value}])
    assert_shows(examples[0], 1)
    same, other = (read([{"question": "q", "image": image(seed)}]) for seed in (1, 2))
    assert examples.fingerprint == same.fingerprint != other.fingerprint


def test_paths_start_at_the_file_and_the_fingerprint_follows_the_pixels(tmp_path):
    found = []
    for folder, name, seed in (("a", "x.png", 1), ("b", "y.bmp", 1), ("c", "x.png", 2)):
        file = jsonl(tmp_path / folder, {"question": "q", "image": name})
        image(seed).save(tmp_path / folder / name)
        found.append(read(file))
        assert_shows(found[-1][0], seed)
    assert found[0].fingerprint == found[1].fingerprint != found[2].fingerprint
    image(3).save(tmp_path / "a/x.png")
    with pytest.raises(UserError, match=r"line 1: an image has changed"):
        found[0][0].images[0].open()


@pytest.mark.parametrize("given", ["e\u0301/e\u0301.png", "\xe9/\xe9.png", "e\u0301/\xe9.png"])
def test_a_path_may_be_in_another_unicode_form_than_its_file(tmp_path, given):
    (tmp_path / "\xe9").mkdir()
    image(1).save(tmp_path / "\xe9" / "e\u0301.png")
    assert_shows(read(jsonl(tmp_path, {"question": "q", "image": given}))[0], 1)


def test_a_tables_header_may_have_any_case_and_a_cell_may_be_empty(tmp_path):
    image(1).save(tmp_path / "a.png")
    (tmp_path / "rows.csv").write_text("Question,IMAGE\nq,a.png\nr,\n")
    shown, bare = read(tmp_path / "rows.csv")
    assert_shows(shown, 1)
    assert shown.columns["image"] == shown.images[0] and bare.images == ()


def test_verls_parquet_and_a_data_set_with_image_features(tmp_path):
    row = {"prompt": [{"role": "user", "content": "<image>or<image>?"}]}
    table = pyarrow.Table.from_pylist(
        [row | {"images": [{"bytes": png(image(s))} for s in (1, 2)]}]
    )
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert_shows(read(tmp_path / "rows.parquet")[0], 1, 2)

    datasets = requirements.module("datasets")
    assert_shows(
        read(datasets.Dataset.from_list([row | {"images": [image(1), image(2)]}]))[0], 1, 2
    )
    # A scheme that nothing can fetch: were it decoded by `datasets`, the error would be another.
    remote = datasets.Dataset.from_list([{"question": "q", "image": "nowhere://x.png"}])
    with pytest.raises(UserError, match="is a URL"):
        read(remote.cast_column("image", datasets.Image()))


def test_photos_are_turned_upright_and_transparency_is_white():
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    turned = read([{"question": "q", "image": png(image(1), exif=exif)}])[0].images[0]
    np.testing.assert_array_equal(turned.open(), np.rot90(pixels(1), -1))
    clear = read([{"question": "q", "image": np.zeros((2, 2, 4), np.uint8)}])[0].images[0]
    assert turned.size == (12, 20) and (np.asarray(clear.open()) == 255).all()


@pytest.mark.parametrize(
    "row, message",
    [
        ({"image": "gone.png"}, "gone.png is not there"),
        ({"image": "."}, "is not there"),
        ({"image": "text.png"}, "text.png cannot be read: its format is unknown"),
        ({"image": "half.png"}, "half.png cannot be read"),
        ({"image": "large.png"}, "large.png has more than 1,000 pixels"),
        ({"image": "deep.png"}, "more than 8 bits"),
        ({"image": "nowhere://x.png"}, "is a URL, and none is fetched"),
        ({"image": 7}, "must be a path"),
        ({"images": ["ok.png"] * 65}, "64 images at most"),
        ({"videos": ["a.mp4"]}, "videos are not read"),
        ({"prompt": user(None, "q")}, "1 places for an image, but there are 0"),
        ({"prompt": user(None, "q", None), "image": "ok.png"}, "2 places .* are 1"),
        ({"prompt": "<image>q", "images": ["ok.png"] * 2}, "1 places .* are 2"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(tmp_path, monkeypatch, row, message):
    monkeypatch.setattr("grpox.data.images.pixels.MAX_PIXELS", 1000)
    files = {"ok": png(image(1)), "text": b"hello", "half": png(image(1))[:400]}
    files |= {"large": png(image(1, 40, 40)), "deep": png(Image.new("I;16", (2, 2)))}
    for name, content in files.items():
        (tmp_path / f"{name}.png").write_bytes(content)
    file = jsonl(tmp_path, {"prompt": "fine"}, {"prompt": "q"} | row)
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        read(file)
    assert [example.images for example in read(file, "ignore")] == [(), ()]


@pytest.mark.parametrize(
    "row, changes, text",
    [
        ({"question": "q"}, {}, "<image><image>q"),
        ({"prompt": user("a", None, "b", None)}, {}, "a<image>b<image>"),
        ({"prompt": "a<image>b<image>"}, {"prompt.template": "({prompt})"}, "(a<image>b<image>)"),
        ({"question": "q"}, {"prompt.system": "S"}, "S\n\n<image><image>q"),
    ],
)
@pytest.mark.slow
def test_images_stand_at_their_places_or_open_the_question(row, changes, text):
    _, found = prompts([row | {"images": [image(1), image(2)]}], changes)
    assert found.text(0) == text
    # The start token, a token for each letter, and 4 patches with 3 framing tokens for each image.
    assert len(found.ids(0)) == found.longest == len(text.replace("<image>", "")) + 2 * 7


def test_cutting_and_rewording_keep_the_images():
    row = {"prompt": "abcdef<image>uvwxyz", "image": image(1)}
    _, cut = prompts([row], {"data": {"max_prompt_tokens": 11, "overlong": "cut"}})
    for ids, text in ((cut.ids(0), "efyz"), (wording.reworded(cut, 0, "why"), "why")):
        assert (ids < 0).sum() == 4
        assert cut.tokenizer.decode(ids[ids >= 0], skip_special_tokens=True) == text
    with pytest.raises(UserError, match="has 19 tokens, and the limit is 11"):
        prompts([row], {"data.max_prompt_tokens": 11})


@pytest.mark.parametrize("mode", ["show", "blank"])
def test_rewards_get_the_real_images_as_pil_images(mode):
    rows = [{"prompt": user(None, "q"), "image": pixels(1)}]
    rows += [{"prompt": [{"role": "user", "content": "q"}], "images": np.stack([pixels(2)] * 2)}]
    seen = {}

    def reward(prompts, image, images, **_):
        seen.update(prompts=prompts, image=image, images=images)
        return [0.0, 0.0]

    with RewardSet([reward]) as scorer:
        scorer.score([Completion(example, "a") for example in read(rows, mode)])
    assert seen["image"] == [image(1), None] and seen["images"] == [None, [image(2)] * 2]
    shown = image(2) if mode == "show" else Image.new("RGB", (20, 12), (128, 128, 128))
    assert seen["prompts"][1][0]["content"] == [
        *[{"type": "image", "image": shown}] * 2,
        {"type": "text", "text": "q"},
    ]


def test_the_docs_examples(tmp_path, capsys):
    page = (requirements.ROOT / "docs/images.md").read_text()
    rows, code = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("json", "python"))
    (tmp_path / "rooms").mkdir()
    for seed in (1, 2):
        image(seed).save(tmp_path / f"rooms/{seed}.png")
    _, found = prompts(str(jsonl(tmp_path, *map(json.loads, rows.splitlines()))))
    assert [found.text(index).count("<image>") for index in range(3)] == [1, 1, 2]
    exec(code, {})
    assert "<observe>" in capsys.readouterr().out


def test_text_survives_a_template_that_reads_only_parts():
    template = "{% for m in messages %}{% for x in m.content %}{{ x.text }}{% endfor %}{% endfor %}"
    _, own = prompts([{"question": "What is 2+2?"}], {"prompt.chat_template": template})
    assert own.text(0) == "What is 2+2?"


@pytest.mark.parametrize("mode", ["show", "ignore"])
def test_dropping_rows_keeps_what_is_known_of_the_images(mode):
    rows = [{"prompt": "?", "images": [image(0)] * (3 if i == 150 else 1)} for i in range(200)]
    backbone, found = prompts(rows, {"data.images": mode})
    own = backbone.prompts(subset(found.examples, range(1, 200)), 8)
    assert len(own.ids(149)) == own.longest


def test_an_export_s_own_template_is_its_only_one(tmp_path):
    source = dataclasses.replace(prompts(["?"])[0].model.source, folder=tmp_path)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "chat_template.json").write_text('{"chat_template": "theirs"}')
    source.save_description(tmp_path / "out", "{{ mine }}")
    assert [file.name for file in tmp_path.glob("out/chat_*")] == ["chat_template.jinja"]
