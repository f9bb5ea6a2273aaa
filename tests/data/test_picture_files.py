"""Picture files as people have them, and the forms in which rows give them."""

import base64
import csv
import io
import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from determined_llm.config.data import Source
from determined_llm.data.pictures import files, written
from determined_llm.data.pictures.scanning import picture_files
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.prompts import PromptTemplate
from determined_llm.data.reading.rows import Row
from determined_llm.data.reading.sources import open_source
from determined_llm.data.tokens.digests import source_identity
from determined_llm.rendering.messages import as_written, content_parts
from determined_llm.rendering.processor import scaled_size
from determined_llm.utils.errors import UserError
from tests.support import tiny, vision


def encoded(image, kind="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def pixels(content):
    picture = files.picture_of(content, "here")
    image = files.open_picture(picture)
    assert image.mode == "RGB" and image.size == (picture.width, picture.height)
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_picture_is_turned_upright_as_pillow_turns_it(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        content = encoded(vision.picture(0, (48, 32)), kind, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        assert expected.size == ((32, 48) if orientation > 4 else (48, 32))
        assert np.array_equal(pixels(content), np.asarray(expected))


def with_palette(**info):
    image = Image.new("P", (4, 4))
    image.putpalette([10, 20, 30])
    return encoded(image, **info)


def one_pixel_png(bits, colour_type, pixel, transparent):
    """Return a PNG with a transparent colour, at a depth that Pillow does not write."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 1, 1, bits, colour_type, 0, 0, 0),
        b"tRNS" + transparent,
        b"IDAT" + zlib.compress(b"\0" + pixel),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def one_pixel_tiff(bits, pixel, white_is_zero):
    tags = {256: 1, 257: 1, 258: bits, 262: int(not white_is_zero), 273: 8, 279: len(pixel)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 10) + pixel + b"\6\0" + entries + bytes(4)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("RGB", (4, 4), (1, 2, 3)), "BMP"), (1, 2, 3)),
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 255, 51))), (204, 204, 255)),
        (encoded(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
        (encoded(Image.new("L", (4, 4), 77)), (77, 77, 77)),
        (encoded(Image.new("1", (4, 4), 1), "TIFF"), (255, 255, 255)),
        (encoded(Image.new("I;16", (4, 4), 257 * 100)), (100, 100, 100)),
        (encoded(Image.new("I;16B", (4, 4), 257 * 100), "TIFF"), (100, 100, 100)),
        (encoded(Image.new("F", (4, 4), 0.2), "TIFF"), (51, 51, 51)),
        (one_pixel_png(16, 0, b"\x12\x34", b"\x12\x34"), (255, 255, 255)),
        (one_pixel_png(16, 0, b"\x12\x34", b"\x12\x35"), (18, 18, 18)),
        (one_pixel_png(16, 2, b"\x12\x34" * 3, b"\x12\x34" * 3), (255, 255, 255)),
        (one_pixel_png(4, 0, b"\x30", b"\x00\x03"), (255, 255, 255)),
        (one_pixel_tiff(16, b"\x64\x64", white_is_zero=True), (155, 155, 155)),
        (one_pixel_tiff(12, b"\x80\x00", white_is_zero=False), (128, 128, 128)),
        (with_palette(), (10, 20, 30)),
        (with_palette(transparency=0), (255, 255, 255)),
        (encoded(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(content, colour):
    assert np.abs(pixels(content) - colour).max() <= 1


def png_header(width, height):
    """Return a PNG that claims this size, and has no pixels that could be decoded."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    return b"\x89PNG\r\n\x1a\n" + chunk + b"\0\0\0\0IDAT"


def read_all(path, columns=None, **options):
    layouts = Layouts(columns, **options)
    opened = open_source(Source(path=str(path), columns=columns), "input", "train")
    return [layouts.read(row) for row in opened.rows(layouts.is_header)]


ASKED = {"prompt": "what", "completion": "a box"}
DRAWN = vision.picture(0, (64, 64))
PAGES = encoded(DRAWN, "TIFF", save_all=True, append_images=[DRAWN])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is not there"),
        (b"", "is not a JPEG"),
        (b"a text", "is not a JPEG"),
        (encoded(DRAWN, "PPM"), "is not a JPEG"),
        (encoded(DRAWN, "JPEG")[:-300], "is broken"),
        (encoded(DRAWN)[:-60], "is broken"),
        (png_header(9000, 9000), "limit of 80,000,000 pixels"),
        (png_header(50000, 50000), "limit of 80,000,000 pixels"),
        (PAGES, "several pages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_names_its_file_and_row(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [ASKED, ASKED | {"image": "bad.png"}])
    with pytest.raises(UserError, match=rf"rows.jsonl, line 2: the picture .*bad.png .*{message}"):
        read_all(path)


def test_a_server_gets_only_pixels_and_a_changed_file_is_not_sent(tmp_path):
    exif = Image.Exif()
    exif[0x010E] = "a private note"
    for kind in ("JPEG", "PNG"):
        path = tmp_path / "picture"
        path.write_bytes(encoded(DRAWN, kind, exif=exif) + b"a private tail")
        picture = files.picture_at(str(path), "here")
        sent = base64.b64decode(files.data_url(picture, 256).partition(",")[2])
        assert b"private" not in sent and Image.open(io.BytesIO(sent)).size == (16, 16)
    whole = base64.b64decode(files.data_url(picture).partition(",")[2])
    assert np.array_equal(pixels(whole), np.asarray(DRAWN))
    path.write_text("another file")
    with pytest.raises(UserError, match="has changed"):
        files.data_url(picture)


@given(st.integers(1, 10**5), st.integers(1, 10**5), st.integers(1, 10**7))
def test_scaling_keeps_the_bound_and_the_shape(width, height, most):
    new_width, new_height = scaled_size(width, height, most)
    assert 1 <= new_width <= width and 1 <= new_height <= height
    assert new_width * new_height <= most
    if min(new_width, new_height) > 1:
        assert abs(new_width * height - new_height * width) <= max(width, height)


CAT, DOG = encoded(vision.picture(1), "JPEG"), encoded(vision.picture(2))
DIGESTS = [xxhash.xxh3_128_hexdigest(content) for content in (CAT, DOG)]
CAT64, DOG64 = (base64.b64encode(content).decode() for content in (CAT, DOG))
NAMES = ["photos/cat.jpg", "photos/dog.png"]
REPLY = {"role": "assistant", "content": "no <image>"}
SLOT = {"type": "image", "text": None}


def chat(first, second):
    texts = [{"type": "text", "text": text} for text in ("is ", " like ")]
    return {"messages": [{"role": "user", "content": [texts[0], first, texts[1], second]}, REPLY]}


MARKED = "is <image> like <image>"
FORMS = {
    "markers": {"images": NAMES, "prompt": MARKED, "completion": REPLY["content"]},
    "pandas on windows": {
        "images": str([name.replace("/", "\\") for name in NAMES]),
        "prompt": MARKED,
        "completion": REPLY["content"],
    },
    "sharegpt": {"images": NAMES, "conversations": [{"from": "human", "value": MARKED}, REPLY]},
    "slots": chat(SLOT, SLOT) | {"Image": NAMES},
    "indices": chat(SLOT | {"index": 1}, SLOT | {"index": 0}) | {"images": NAMES[::-1]},
    "paths": chat(SLOT | {"path": NAMES[0]}, {"type": "image", "image": NAMES[1]}),
    "slot and path": chat(SLOT, SLOT | {"url": NAMES[1]}) | {"image": NAMES[0]},
    "base64": chat(SLOT | {"base64": CAT64}, SLOT | {"image": DOG64}),
    "openai": chat(
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{CAT64}"}},
        {"type": "input_image", "image_url": f"data:image/png;base64,{DOG64}"},
    ),
    "url-safe": chat(SLOT, SLOT)
    | {"images": [base64.urlsafe_b64encode(content).decode() for content in (CAT, DOG)]},
    "python's str": chat(SLOT, SLOT) | {"images": [str(CAT64.encode()), str(DOG)]},
    "picture and text": {
        "messages": [
            {
                "role": "user",
                "content": [
                    {"text": "is "},
                    {"image": NAMES[0], "text": " like "},
                    {"type": "text", "image": NAMES[1], "text": "<image>"},
                ],
            },
            REPLY,
        ]
    },
    "slot with text": {
        "messages": [{"role": "user", "content": ["is ", SLOT | {"text": " like "}, SLOT]}, REPLY],
        "images": NAMES,
    },
    "ollama": {"messages": [{"role": "user", "content": MARKED, "images": [CAT64, DOG64]}, REPLY]},
    "structs": chat(SLOT, SLOT)
    | {"images": [{"bytes": CAT64, "path": "gone.jpg"}, {"bytes": None, "path": NAMES[1]}]},
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set" / "photos").mkdir(parents=True)
    for name, content in zip(NAMES, (CAT, DOG), strict=True):
        (tmp_path / "set" / name).write_bytes(content)
    return tmp_path / "set"


def assert_is_cat_and_dog(record):
    assert [as_written(turn) for turn in record.messages] == [
        {"role": "user", "content": MARKED},
        REPLY,
    ]
    assert [picture.digest for picture in record.pictures] == DIGESTS


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_chat_also_in_a_table_and_after_a_move(folder, form):
    row = FORMS[form]
    tiny.write_jsonl(folder / "rows.jsonl", [row, ASKED])
    with (folder / "rows.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file).writerows([list(row), cells])
    in_table, in_lines, text = read_all(folder)  # The pictures in the folder are not rows.
    assert not text.record.pictures
    for read in (in_table, in_lines):
        assert_is_cat_and_dog(read.record)
        assert read.unused == []
        moved = written.with_absolute_paths(read.row, None)
        assert_is_cat_and_dog(Layouts(None).record(Row("elsewhere", moved)))
    named = {each.address for each in in_lines.record.pictures if each.content is None}
    assert set(picture_files(open_source(Source(path=str(folder)), "input", "train"))) == named


def test_the_hubs_struct_a_named_column_and_a_nested_one(folder):
    structs = [{"bytes": CAT, "path": None}, {"bytes": DOG, "path": "dog.png"}]
    asked = {"prompt": MARKED, "completion": REPLY["content"]}
    table = pa.Table.from_pylist([asked | {"scan": structs}, ASKED | {"scan": None}])
    pq.write_table(table, folder / "rows.parquet")
    with_pictures, text = read_all(folder / "rows.parquet", {"image": "scan"})
    assert_is_cat_and_dog(with_pictures.record)
    assert not text.record.pictures
    with pytest.raises(UserError, match=r"row 1: the field `scan` .*columns: {image: scan}"):
        read_all(folder / "rows.parquet")
    path = tiny.write_jsonl(folder / "rows.jsonl", [asked | {"meta": {"scans": NAMES}}])
    assert_is_cat_and_dog(read_all(path, {"image": "meta.scans"})[0].record)
    opened = open_source(Source(path=str(path), columns={"image": "meta.scans"}), "input", "train")
    assert list(picture_files(opened)) == [str(folder / name) for name in NAMES]


def test_without_markers_the_pictures_come_first_and_a_template_can_place_them(folder):
    path = tiny.write_jsonl(folder / "rows.jsonl", [ASKED | {"image": NAMES[0], "system": "s"}])

    def question(template):
        given = template and PromptTemplate(template, "data.prompt_template")
        return as_written(read_all(path, template=given)[0].record.messages[1])["content"]

    assert question(None) == "<image>what"
    assert question("Say {prompt}") == "<image>Say what"
    assert question("Describe {image}.") == "Describe <image>."


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ASKED | {"prompt": MARKED, "image": NAMES[0]}, "1 picture.*places for 2"),
        (ASKED | {"prompt": "<image>", "images": NAMES}, "2 picture.*places for 1"),
        (ASKED | {"prompt": "<image>", "images": []}, "0 picture.*places for 1"),
        (chat(SLOT, SLOT), "0 picture.*places for 2"),
        (ASKED | {"image": "https://example.invalid/cat"}, "none is ever fetched"),
        (chat(*[{"type": "image_url", "image_url": "http://example.invalid/a"}] * 2), "fetched"),
        (ASKED | {"image": "data:image/png;base64,!!"}, "not valid base64"),
        (ASKED | {"image": "rows.jsonl"}, "is not a JPEG"),
        (ASKED | {"image": [[0, 0], [0, 0]]}, "expected a picture"),
        (ASKED | {"image": NAMES[0], "images": NAMES[1]}, "hold different pictures"),
        (ASKED | {"prompt": "<image>", "image": "0001"}, "would not see"),
        (ASKED | {"image": "photos/0001"}, "photos/0001 is not there"),
        (ASKED | {"image": {"src": NAMES[0]}}, "expected a picture"),
        (ASKED | {"image": SLOT | {"src": NAMES[0]}}, "expected a picture"),
        (ASKED | {"image": "AAAA" * 300}, "is not a JPEG"),
        (ASKED | {"image": str(DOG)[:-9]}, "cut off"),
        (ASKED | {"file_name": NAMES[0]}, "columns: {image: file_name}"),
        (ASKED | {"scan": DOG64}, "columns: {image: scan}"),
        (ASKED | {"image": CAT64, "image_2": "gone.png"}, r"{image: image\+image_2}"),
        (ASKED | {"image": NAMES[0], "left_image": NAMES[1]}, r"{image: image\+left_image}"),
        ({"input": NAMES[0], "output": "a cat"}, "`input` holds a picture"),
        ({"messages": [{"role": "user", "content": "", "image": CAT64, "images": NAMES}]}, "diff"),
        ({"text": "a cat", "image": NAMES[0]}, "needs a chat"),
        ({"messages": [REPLY | {"images": NAMES[:1]}]}, "a reply cannot hold a picture"),
    ],
)
def test_a_row_that_cannot_be_meant_so_is_refused(folder, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1.*{message}"):
        read_all(tiny.write_jsonl(folder / "rows.jsonl", [row]))


def test_text_beside_a_column_that_is_no_picture_or_is_ignored(folder):
    rows = [ASKED | {"image": value} for value in ("ubuntu:24.04", "library/ubuntu", 7)]
    rows.append(ASKED | {"prompt": "<image>"})
    reads = read_all(tiny.write_jsonl(folder / "rows.jsonl", rows))
    assert [read.unused for read in reads] == [["image"], ["image"], ["image"], []]
    assert not any(read.record.pictures for read in reads)
    path = tiny.write_jsonl(folder / "rows.jsonl", [ASKED | {"image": "gone.png"}])
    (read,) = read_all(path, {"image": "none"})
    assert read.unused == ["image"] and not read.record.pictures
    with pytest.raises(UserError, match="would not see"):  # The job's column is misspelled.
        read_all(tiny.write_jsonl(path, [ASKED | {"scan": NAMES[0]}]), {"image": "scna"})
    article = {"text": "news", "image": "https://example.invalid/a.jpg"}
    (read,) = read_all(tiny.write_jsonl(path, [article]), prefer_text=True)
    assert read.unused == ["image"] and read.record.text == "news"


def test_names_of_pictures_that_the_text_does_not_need_stay_text(folder):
    rows = [
        ASKED | {"file_name": "gone.png", "thumbnail": NAMES[0], "key": "Qk" + "x" * 50},
        ASKED | {"prompt": "assets/logo.png", "image": {"name": "nginx", "tag": "1.2"}},
        ASKED | {"image": NAMES[0], "file_name": NAMES[0], "image_path": "old/cat.jpg"},
        ASKED | {"image": CAT64, "image_path": NAMES[0], "prompt": "Is it cat.jpg"},
    ]
    reads = read_all(tiny.write_jsonl(folder / "rows.jsonl", rows))
    assert [len(read.record.pictures) for read in reads] == [0, 0, 1, 1]
    article = {"text": "news", "image": {"src": "https://example.invalid/a.jpg", "alt": "a"}}
    (read,) = read_all(tiny.write_jsonl(folder / "rows.jsonl", [article]), prefer_text=True)
    assert read.record.text == "news"


@pytest.mark.parametrize("cells", [NAMES, [CAT, DOG], [CAT64, DOG64]], ids=["names", "bytes", "64"])
def test_a_template_shows_two_columns_of_pictures_or_refuses_them(folder, cells):
    path = folder / "rows.parquet"
    row = {"back": cells[1], "front": cells[0], "completion": REPLY["content"]}
    pq.write_table(pa.Table.from_pylist([row]), path)

    def read(named, text="is {front} like {back}"):
        template = PromptTemplate(text, "data.prompt_template")
        return read_all(path, named and {"image": named}, template=template)[0].record

    assert_is_cat_and_dog(read("front+back"))
    assert_is_cat_and_dog(read("back+front"))
    for named, remedy in [(None, "back"), ("front", r"front\+back"), ("front+bak", r"front\+back")]:
        with pytest.raises(UserError, match=rf"would not see.*{{image: {remedy}}}"):
            read(named)
    with pytest.raises(UserError, match=r"Add {back}"):
        read("front+back", "is {front} like <image>")
    if cells is NAMES:
        assert read("none").messages[0]["content"] == "is photos/cat.jpg like photos/dog.png"


def test_joined_columns_keep_their_order_and_a_row_may_lack_one(folder):
    asked = {"prompt": MARKED, "completion": REPLY["content"]}
    rows = [asked | {"b": NAMES[1], "meta": {"a": NAMES[0]}}, ASKED | {"b": NAMES[1]}]
    path = tiny.write_jsonl(folder / "rows.jsonl", rows)
    columns = {"image": "meta.a+b"}
    both, one = read_all(path, columns)
    assert_is_cat_and_dog(both.record)
    assert [picture.digest for picture in one.record.pictures] == DIGESTS[1:]
    opened = open_source(Source(path=str(path), columns=columns), "input", "train")
    assert set(picture_files(opened)) == {str(folder / name) for name in NAMES}
    with pytest.raises(UserError, match="`b` holds a picture"):  # The second name is misspelled.
        read_all(tiny.write_jsonl(path, [rows[0] | ASKED]), {"image": "meta.a+c"})


def test_only_a_users_turn_has_markers():
    def turns_of(question, result):
        texts = {"system": "Mind <image>.", "user": question, "tool": result, "assistant": "a box"}
        turns = [{"role": role, "content": text} for role, text in texts.items()]
        return Layouts(None).record(Row("here", {"messages": turns, "image": DOG64})).messages

    for question, result in [("what", "ok"), ("<image>what", "<svg><image>")]:
        system, user, tool, _ = turns_of(question, result)
        assert (system["content"], tool["content"]) == ("Mind <image>.", result)
        assert len(user["pictures"]) == 1 and as_written(user)["content"] == "<image>what"
    with pytest.raises(UserError, match="Write `<image>` in the user's turn"):
        turns_of("what", "<svg><image>")


@pytest.mark.parametrize("cell", [lambda n: f"{n}.png", lambda n: {"bytes": DOG + bytes([n])}])
def test_a_fraction_by_the_picture_keeps_its_questions_together(tmp_path, cell):
    rows = [{"image": cell(number % 10), "number": number} for number in range(30)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")

    def pictures(fraction):
        source = Source(path=str(tmp_path / "rows.parquet"), fraction=fraction, by=["image"])
        return {row.fields["number"] % 10 for row in open_source(source, "", "train").rows(bool)}

    assert len(pictures(0.2)) == 2 and pictures(-0.2) == set(range(10)) - pictures(0.2)


@given(st.lists(st.one_of(st.none(), st.text("ab <image>\ufdd1", min_size=1)), min_size=1))
def test_parts_keep_their_order_and_no_text_becomes_a_picture(items):
    parts = [SLOT | {"base64": DOG64} if item is None else {"text": item} for item in items]
    turns = [{"role": "user", "content": parts}, REPLY]
    turn = Layouts(None).record(Row("here", {"messages": turns})).messages[0]
    spelled = "".join(part["text"] for part in content_parts(turn, lambda _: {"text": "P"}))
    expected = "".join("P" if item is None else item for item in items)
    assert spelled == (expected.replace("\ufdd1", "") if None in items else expected)


def test_a_sources_identity_follows_its_pictures_and_not_their_place(folder, tmp_path):
    def identity(place):
        return source_identity(open_source(Source(path=str(place / "rows.jsonl")), "input", "test"))

    tiny.write_jsonl(folder / "rows.jsonl", [ASKED])
    assert "pictures (digest)" not in identity(folder)
    tiny.write_jsonl(folder / "rows.jsonl", [ASKED, FORMS["paths"]])
    first = identity(folder)
    moved = folder.rename(tmp_path / "moved")
    assert identity(moved) == first
    (moved / NAMES[1]).write_bytes(CAT)
    assert identity(moved) != first


def test_a_row_may_name_the_folder_of_its_pictures(folder, tmp_path):
    roots = [str(folder), "set", "set/"]
    rows = [FORMS["markers"] | {"image_root": root} for root in roots]
    for read in read_all(tiny.write_jsonl(tmp_path / "answers.jsonl", rows)):
        assert_is_cat_and_dog(read.record)
        assert read.unused == []


def test_a_relative_path_in_a_bucket_starts_at_the_rows_folder():
    assert written.address_of("a/b.png", "s3://data/set/rows.jsonl") == "s3://data/set/a/b.png"
    assert written.address_of("../b.png", "s3://data/set/rows.jsonl") == "s3://data/b.png"
    assert written.address_of("b.png", "gs://data/rows.jsonl") == "gs://data/b.png"
    assert written.address_of("/b.png", "gs://data/rows.jsonl") == "/b.png"
