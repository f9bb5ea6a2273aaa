"""Puts a row's pictures into its turns, and reads them.

    pictures = RowPictures(row, named=None, opens=True)
    turns = pictures.in_turns(turns)    # Each picture stands in a turn, with its digest and size.

Where the pictures of a column go is decided by the first of these that the chat has: slots, such as
`{"type": "image"}`, or `<image>` markers in the user's turns. With neither, they come
before the text of the first user's turn.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from determined_llm.data.pictures import files, written
from determined_llm.data.pictures.written import WrittenPicture
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.rendering.messages import Message, pictures_in, with_pictures
from determined_llm.rendering.pictures import MARKER, WRITTEN_MARKER, Picture
from determined_llm.rendering.records import Chat, Pair, Record
from determined_llm.utils.errors import UserError

_PICTURE_WORDS = ("image", "img", "picture", "photo")
# MMMU numbers its columns of pictures.
_NUMBERED_COLUMN = re.compile(rf"({'|'.join(_PICTURE_WORDS)})_?\d+")
# An `imagefolder` of the `datasets` library names its pictures in `file_name`.
_COLUMN_OF_FILES = re.compile("|".join([*_PICTURE_WORDS, "file_?name"]))


class RowPictures:
    """The pictures of one row. `named` is the job's `columns.image`.

    If `opens` is false, the pictures are placed but not read.
    """

    def __init__(self, row: Row, named: str | None, opens: bool) -> None:
        self._row = row
        self._named = named
        self._opens = opens
        self.columns = written.picture_columns(row, named)
        """The row's columns for pictures, which may be empty."""
        self._by_column: dict[str, list[WrittenPicture]] = {}
        self._joined_names: list[str] = []
        self._in_column = self._column_pictures() if self.columns else None
        self._read = dict(row.pictures or {})
        self._placed: list[Picture] = []

    def _column_pictures(self) -> list[WrittenPicture]:
        """Return the pictures in `columns`, which must agree unless the job has joined them."""
        row = self._row
        for name in self.columns:
            where = f"{row.where}, field `{name}`"
            self._by_column[name] = written.from_cell(row.fields[name], where)
        joined = [normal_name(name) for name in written.names_in(self._named)[1:]]
        if normal_name(self.columns[0]) not in joined:
            return _agreed(self._by_column, row.where)
        self._joined_names = joined
        return [picture for name in self.columns for picture in self._by_column[name]]

    def row_with_markers(self, placeholders: Sequence[str], beside: Row | None = None) -> Row:
        """Return the row for a prompt template, in which `{image}` gives the pictures' places.

        `placeholders` are the template's names, whose order the pictures of several columns then
        take. The columns of `beside` are kept too.
        """
        markers = dict.fromkeys(self.columns, WRITTEN_MARKER * len(self._in_column or ()))
        if self._joined_names:
            markers = {name: WRITTEN_MARKER * len(self._by_column[name]) for name in self.columns}
            self._take_order_of(placeholders)
        return self._row._replace(fields=(beside or self._row).fields | markers)

    def _take_order_of(self, placeholders: Sequence[str]) -> None:
        order = list(map(normal_name, placeholders))
        placed = [name for name in self.columns if normal_name(name) in order]
        if not placed:
            return
        for name in self.columns:
            if self._by_column[name] and name not in placed:
                raise UserError(
                    f"{self._row.where}: the prompt template places the picture in `{placed[0]}`, "
                    f"and not that in `{name}`. Add {{{name}}} to it."
                )
        placed.sort(key=lambda name: order.index(normal_name(name)))
        self._in_column = [picture for name in placed for picture in self._by_column[name]]

    def in_record(self, record: Record) -> Record:
        """Return the row's record with its pictures. Refuse them beside plain text or tokens."""
        if isinstance(record, Chat):
            return self._in_chat(record)
        if isinstance(record, Pair):
            rejected = self._in_chat(record.rejected) if record.rejected else None
            return Pair(self._in_chat(record.chosen), rejected)
        if self._in_column:
            column = self.columns[0]
            raise UserError(
                f"{self._row.where}: the picture in `{column}` needs a chat, and the row is plain "
                "text or tokens. Name the prompt with `columns: {prompt: COLUMN}`, or write one "
                f'such as `prompt_template: "{{{column}}}Describe this."`. If the text stands '
                "alone, write `columns: {image: none}`."
            )
        return record

    def _in_chat(self, chat: Chat) -> Chat:
        if self._in_column is None and not pictures_in(chat.messages):
            return chat
        return Chat(self.in_turns(chat.messages), chat.tools)

    def in_turns(self, turns: list[Message]) -> list[Message]:
        """Return the turns with the row's pictures. Raise `UserError` for any that is unusable."""
        turns = _with_column(turns, self._in_column, self._row.where)
        pictures = pictures_in(turns)
        self._placed += pictures
        if not (pictures and self._opens):
            return turns
        return with_pictures(turns, map(self._open, pictures))

    def _open(self, picture: Picture) -> Picture:
        if not isinstance(picture, WrittenPicture) or picture.value is None:
            return picture
        if picture.value not in self._read:  # The two chats of a pair have the same pictures.
            self._read[picture.value] = read_value(picture.value, self._row)
        return self._read[picture.value]

    def refuse_as_text(self, columns: Iterable[str]) -> None:
        """Raise `UserError` if a picture is in one of `columns`, which go into the prompt as text.

        The model would get the picture's name, or its base64.
        """
        if self._named == written.NO_COLUMN:
            return
        for name in columns:
            cell = self._row.fields.get(name)
            if written.is_plain_text(cell) or name in self.columns:
                continue
            first = written.first_item(cell)
            is_named = written.has_picture_ending(first) and self._is_another_picture(str(first))
            if is_named or written.is_embedded(first):
                raise self._unseen(name, is_in_prompt=True)

    def _is_another_picture(self, name: str) -> bool:
        """Return whether a file's name in the prompt is a picture, and none of those in `columns`.

        A text may be about the name alone, so the file must exist, or stand beside other files.
        """
        shown = self._addresses_of(self._in_column or ())
        if written.address_of(name.strip(), self._row.file) in shown:
            return False
        is_only_a_name = len(name.split()) == 1
        return (bool(shown) and is_only_a_name) or written.is_file(name, self._row.file)

    def refuse_unused(self, unused: Collection[str]) -> None:
        """Raise `UserError` if a picture is in one of `unused`, the columns that the job ignores.

        A model that got the text alone would learn, or answer, about a picture that it never saw.
        Nothing is refused if the job has chosen among the row's columns, or none.
        """
        has_chosen = self._named and self.columns and len(self.columns) >= len(self._joined_names)
        if self._named == written.NO_COLUMN or has_chosen:
            return
        for name in unused:
            cell = self._row.fields.get(name)
            if written.is_plain_text(cell) and normal_name(name) not in written.USUAL_COLUMNS:
                continue
            first = written.first_item(cell)
            if self._names_a_picture(name, first) or written.is_embedded(first):
                raise self._unseen(name, is_in_prompt=False)

    def _names_a_picture(self, column: str, value: object) -> bool:
        """Return whether a cell names a picture's file on which the row's text seems to depend.

        That is so if the column is named for pictures, the job names a column that the row lacks,
        or the row has a marker. Other columns may mention a file that the text does not need, such
        as a product's thumbnail.
        """
        if not isinstance(value, str):
            return False
        name = normal_name(column)
        if not written.has_picture_ending(value):
            return name in written.USUAL_COLUMNS and self._has_marker_but_no_picture()
        if self._joined_names or _NUMBERED_COLUMN.fullmatch(name):
            return True
        if not self._placed and (self._named or name.startswith(_PICTURE_WORDS)):
            return True
        if _COLUMN_OF_FILES.search(name) and not self._may_be_origin(value):
            return written.is_file(value, self._row.file) or self._has_marker_but_no_picture()
        return self._has_marker_but_no_picture()

    def _has_marker_but_no_picture(self) -> bool:
        return not self._placed and WRITTEN_MARKER in str(self._row.fields)

    def _may_be_origin(self, name: str) -> bool:
        """Return whether a file's name may only say where a picture that is used came from."""
        if any(getattr(picture, "file_name", None) is None for picture in self._placed):
            return True
        return written.address_of(name.strip(), self._row.file) in self._addresses_of(self._placed)

    def _addresses_of(self, pictures: Iterable[Picture]) -> set[str]:
        names = (getattr(picture, "file_name", None) for picture in pictures)
        return {written.address_of(name, self._row.file) for name in names if name}

    def _unseen(self, column: str, *, is_in_prompt: bool) -> UserError:
        """Return the error for a column whose picture would not reach the model."""
        shown = self.columns if self._joined_names else self.columns[:1]
        with_it = written.AND.join([*shown, f"{column:.40}"])
        if not shown:
            otherwise = "If the text stands alone, write `columns: {image: none}`."
        elif is_in_prompt:
            otherwise = "Otherwise take it out of the prompt."
        else:
            otherwise = f"To leave it out, write `columns: {{image: {written.AND.join(shown)}}}`."
        return UserError(
            f"{self._row.where}: the field `{column:.40}` holds a picture that the model would not "
            f"see. To show it, write `columns: {{image: {with_it}}}`. {otherwise}"
        )


def _agreed(by_column: Mapping[str, list[WrittenPicture]], where: str) -> list[WrittenPicture]:
    """Return the pictures of columns that are each meant to hold all of a row's."""
    filled = [pictures for pictures in by_column.values() if pictures]
    if any(pictures != filled[0] for pictures in filled[1:]):
        raise UserError(
            f"{where}: the fields {' and '.join(f'`{name}`' for name in by_column)} hold "
            f"different pictures. Choose with `columns: {{image: {next(iter(by_column))}}}`, or "
            f"show all with `columns: {{image: {written.AND.join(by_column)}}}`."
        )
    return filled[0] if filled else []


def _with_column(
    turns: list[Message], pictures: Sequence[WrittenPicture] | None, where: str
) -> list[Message]:
    """Return the turns with a column's pictures in their places. Refuse a count that differs.

    `pictures` is None if the row has no such column. `<image>` is then ordinary text.
    """
    in_turns = pictures_in(turns)
    slots = [each for each in in_turns if _is_slot(each)]
    if pictures is None and not slots:
        return turns
    pictures = pictures or []
    if not in_turns:
        turns = _with_markers_as_slots(turns)
        if pictures and not pictures_in(turns):
            _refuse_marker_of_tool(turns, where)
            turns = _with_leading_slots(turns, len(pictures))
        in_turns = pictures_in(turns)
        slots = in_turns
    if len(slots) != len(pictures):
        raise UserError(
            f"{where}: it has {len(pictures)} picture(s) in a column, and its text has places for "
            f"{len(slots)}. Give each picture one `<image>` marker in a user's turn, or one part "
            "of type `image`. If the pictures are in another column, name it with "
            "`columns: {image: COLUMN}`."
        )
    indices = [getattr(slot, "index", None) for slot in slots]
    if set(indices) == set(range(len(pictures))):
        pictures = [pictures[index] for index in indices if index is not None]
    remaining = iter(pictures)
    return with_pictures(turns, [next(remaining) if _is_slot(each) else each for each in in_turns])


def _refuse_marker_of_tool(turns: list[Message], where: str) -> None:
    """Refuse a chat whose only marker is in a tool's result, which may be meant as the place."""
    if any(turn["role"] == "tool" and WRITTEN_MARKER in turn["content"] for turn in turns):
        raise UserError(
            f"{where}: a tool's result has `<image>`, which is no place for a picture there. Write "
            "`<image>` in the user's turn that shows the picture. The tool's then stays text."
        )


def _is_slot(picture: Picture) -> bool:
    return isinstance(picture, WrittenPicture) and picture.value is None


def _slots(count: int) -> list[Picture]:
    return [WrittenPicture("", 0, 0) for _ in range(count)]


def _with_markers_as_slots(turns: list[Message]) -> list[Message]:
    marked = []
    for turn in turns:
        if turn["role"] == "user" and WRITTEN_MARKER in turn["content"]:
            content = turn["content"].replace(MARKER, "").replace(WRITTEN_MARKER, MARKER)
            turn = turn | {"content": content, "pictures": _slots(content.count(MARKER))}
        marked.append(turn)
    return marked


def _with_leading_slots(turns: list[Message], count: int) -> list[Message]:
    turns = list(turns)
    roles = [turn["role"] for turn in turns]
    if "user" in roles:
        first = roles.index("user")
    else:  # The pictures are the whole prompt.
        first = 1 if roles[:1] == ["system"] else 0
        turns.insert(first, {"role": "user", "content": ""})
    content = MARKER * count + turns[first]["content"].replace(MARKER, "")
    turns[first] = turns[first] | {"content": content, "pictures": _slots(count)}
    return turns


def read_value(value: str | bytes, row: Row) -> Picture:
    """Read and check the picture that one of a row's values gives, as `written` defines them."""
    if isinstance(value, str) and not written.is_inline(value):
        return files.picture_at(written.address_of(value, row.file), row.where)
    return files.picture_of(written.inline_bytes(value, row.where), row.where, row.source or "")
