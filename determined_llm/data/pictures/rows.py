"""Puts a row's pictures into its turns, and reads them.

    pictures = RowPictures(row, named=None, opens=True)
    turns = pictures.in_turns(turns)    # Each picture stands in a turn, with its digest and size.

Where the pictures of a column go is decided by the first of these that the chat has: slots, such as
`{"type": "image"}`, or `<image>` markers outside the assistant's turns. With neither, they come
before the text of the first user's turn.
"""

from collections.abc import Collection, Sequence

from determined_llm.data.pictures import files, written
from determined_llm.data.pictures.written import WrittenPicture
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.rendering.messages import Message, pictures_in, with_pictures
from determined_llm.rendering.pictures import MARKER, WRITTEN_MARKER, Picture
from determined_llm.rendering.records import Chat, Pair, Record
from determined_llm.utils.errors import UserError

_PICTURE_WORDS = ("image", "img", "picture", "photo")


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
        self._in_column = _column_pictures(row, self.columns) if self.columns else None
        self._read = dict(row.pictures or {})
        self._has_pictures = False

    def row_with_markers(self, beside: Row | None = None) -> Row:
        """Return the row for a prompt template, in which `{image}` gives the pictures' places.

        The columns of `beside` are kept too.
        """
        markers = dict.fromkeys(self.columns, WRITTEN_MARKER * len(self._in_column or ()))
        return self._row._replace(fields=(beside or self._row).fields | markers)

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
        return Chat(self.in_turns(chat.messages), chat.tools)

    def in_turns(self, turns: list[Message]) -> list[Message]:
        """Return the turns with the row's pictures. Raise `UserError` for any that is unusable."""
        turns = _with_column(turns, self._in_column, self._row.where)
        pictures = pictures_in(turns)
        self._has_pictures |= bool(pictures)
        if not (pictures and self._opens):
            return turns
        return with_pictures(turns, map(self._open, pictures))

    def _open(self, picture: Picture) -> Picture:
        if not isinstance(picture, WrittenPicture) or picture.value is None:
            return picture
        if picture.value not in self._read:  # The two chats of a pair have the same pictures.
            self._read[picture.value] = read_value(picture.value, self._row)
        return self._read[picture.value]

    def refuse_unused(self, unused: Collection[str]) -> None:
        """Raise `UserError` if a picture is in one of `unused`, the columns that the job ignores.

        A model that got the text alone would learn, or answer, about a picture that it never saw.
        Nothing is refused if the job has chosen one of the row's columns, or none.
        """
        row = self._row
        if self._named == written.NO_COLUMN or (self._named and self.columns):
            return
        for name in unused:
            value = row.fields.get(name)
            first = value[0] if isinstance(value, list) and value else value
            # Beside pictures that are used, a file's name is only a note on where they came from.
            is_named = not self._has_pictures and self._names_a_picture(name, first)
            if is_named or _is_embedded(first):
                raise UserError(
                    f"{row.where}: the field `{name:.40}` holds a picture that the model would not "
                    f"see. To show it, write `columns: {{image: {name:.40}}}`. If the text stands "
                    "alone, write `columns: {image: none}`."
                )

    def _names_a_picture(self, column: str, value: object) -> bool:
        """Return whether a cell names a picture's file on which the row's text seems to depend.

        That is so if the column is named for pictures, the job names a column that the row lacks,
        or the row has a marker. Other columns may mention a file that the text does not need, such
        as a product's thumbnail.
        """
        if not isinstance(value, str):
            return False
        is_file = bool(written.PICTURE_FILE.search(value[-300:]))
        if is_file and (self._named or normal_name(column).startswith(_PICTURE_WORDS)):
            return True
        may_be_file = is_file or column.strip().lower() in written.USUAL_COLUMNS
        return may_be_file and WRITTEN_MARKER in str(self._row.fields)


def _column_pictures(row: Row, columns: Sequence[str]) -> list[WrittenPicture]:
    """Return the pictures in a row's `written.picture_columns`, which must not disagree."""
    found = {
        name: written.from_cell(row.fields[name], f"{row.where}, field `{name}`")
        for name in columns
    }
    filled = [pictures for pictures in found.values() if pictures]
    if any(pictures != filled[0] for pictures in filled[1:]):
        raise UserError(
            f"{row.where}: the fields {' and '.join(f'`{name}`' for name in columns)} hold "
            f"different pictures. Choose with `columns: {{image: {columns[0]}}}`."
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
            turns = _with_leading_slots(turns, len(pictures))
        in_turns = pictures_in(turns)
        slots = in_turns
    if len(slots) != len(pictures):
        raise UserError(
            f"{where}: it has {len(pictures)} picture(s) in a column, and its text has places for "
            f"{len(slots)}. Give each picture one `<image>` marker or one part of type `image`. If "
            "the pictures are in another column, name it with `columns: {image: COLUMN}`."
        )
    indices = [getattr(slot, "index", None) for slot in slots]
    if set(indices) == set(range(len(pictures))):
        pictures = [pictures[index] for index in indices if index is not None]
    remaining = iter(pictures)
    return with_pictures(turns, [next(remaining) if _is_slot(each) else each for each in in_turns])


def _is_slot(picture: Picture) -> bool:
    return isinstance(picture, WrittenPicture) and picture.value is None


def _slots(count: int) -> list[Picture]:
    return [WrittenPicture("", 0, 0) for _ in range(count)]


def _with_markers_as_slots(turns: list[Message]) -> list[Message]:
    marked = []
    for turn in turns:
        if turn["role"] != "assistant" and WRITTEN_MARKER in turn["content"]:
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


def _is_embedded(value: object) -> bool:
    if isinstance(value, dict):
        return "bytes" in value and value.keys() <= {"bytes", "path"}  # As the Hub stores one.
    return isinstance(value, str) and value.startswith("data:image/")
