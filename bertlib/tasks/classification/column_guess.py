"""Tells by their cells which columns hold the texts and labels, where no flag or usual name does.

It also tells whether those are classes, lists of labels or scores. A wrong guess trains a wrong
model, so any doubt is a refusal that lists the candidates.
"""

import dataclasses
import functools
import heapq
import random
import re
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from bertlib.data import delimited, labelled_text, table_files
from bertlib.data.labelled_text import readings, tidy_label
from bertlib.data.table import TEXTS, Role, Table
from bertlib.errors import UserError, listed, quoted
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION
from bertlib.tasks import overview

_SAMPLE_ROWS = 20_000
_TESTED_CELLS = 500
_MOST_TITLE_ROWS = 3
_PROSE_WORDS = 3


def _names(words: str) -> re.Pattern[str]:
    """Matches a name that ends in one of these words, or in its plural."""
    return re.compile(rf"(?<![a-z])({'|'.join(words.split())})(s|e|es|en|n)?\W*\d*$")


# Names only support what the cells show, so a language that is missing here is still read.
_TEXT_NAME = _names(
    "text sentence review comment tweet message content body title subject question query answer "
    "description utterance betreff nachricht kommentar inhalt titel texto mensaje comentario avis "
    "commentaire testo tekst текст отзыв 本文 件名 テキスト レビュー 文本 内容 评论 본문 리뷰"
)
_CLASS_NAME = _names(
    "label class category categori target intent topic sentiment emotion tag kategori klasse thema "
    "catégorie categoría categoria clase etiqueta категория класс метка ラベル カテゴリー? 分類 "
    "标签 类别 分类 라벨 분류"
)
_SCORE_NAME = _names(
    "score rating star similarity relatedness bewertung punkt stern puntuación nota оценка 評価 "
    "スコア 点数 评分 평점"
)
# Beside a column named "text" or "sentence", such a one is the other half of a pair.
_HALF_NAME = re.compile(
    r"^((text|sentence)[ _-]?(pair|[ab12])|query|question|premise|hypothesis|claim|evidence)$"
)
# Such a column is the label only if nothing else could be.
_ASIDE_NAME = _names(
    "name user username author customer annotator source channel language lang country city "
    "address autor kunde quelle sprache auteur client nombre cliente автор имя 名前 氏名 姓名 이름"
)
_DATE_NAME = _names(
    "date time timestamp year month day weekday created updated at datum zeit jahr monat fecha año "
    "année дата год 日付 日時 日期 时间 날짜"
)
_INDEX_NAME = _names(
    "id idx index nr no split fold set subset partition batch train test номер 番号 编号 번호"
)

_DATE_OR_ADDRESS = re.compile(
    r"\d{4}([-/]\d\d?(\D.{0,30})?|\s?[年년.]\s?\d\d?\s?[月월.].{0,30})"  # 2024-05-17, 2024年5月
    r"|\d\d?[-/. ]+(\d\d?[-/. ]+|[^\W\d_]{3,10}[-/., ]+)\d\d(\d\d)?(\W+\d\d?:.{2,20})?"  # 17 May 24
    r"|([^\W\d_]{3,10}[., ]+){1,2}(\d\d?\w{0,2},? )?(\d\d:.{2,15})?(19|20)\d\d(\W+\d\d?:.{2,20})?"
    r"|\d\d?:\d\d(:\d\d)?( ?[ap]m)?|(19|20)\d\d([01]\d[0-3]\d)?|\d{9,}(\.\d+)?"
    r"|[^\s@]+@[^\s@]+\.\w+|(\w+://|www\.)\S+"
)
_PARTS_OF_DATA = re.compile(r"(train|test|dev|val|valid|eval|hold.?out)(ing|ation|elopment)?")
_VERDICTS = {"accept", "reject", "ignore"}  # Prodigy's
# A word is about two characters of Chinese or Japanese, and four of Thai, Lao, Burmese or Khmer.
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]{1,2}|[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]{1,4}"
    r"|[^\W\d_][^\s\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]*"
)


@dataclasses.dataclass
class _Column:
    """A sample of a column's cells, tidied as labels are. An empty one stands for any gap."""

    position: int
    name: str
    cells: list[str]

    def is_named(self, pattern: re.Pattern[str]) -> bool:
        return _is_named(self.name, pattern)

    @functools.cached_property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @functools.cached_property
    def values(self) -> set[str]:
        return {cell.casefold() for cell in self.filled}

    def mostly(self, test: Callable[[str], object]) -> bool:
        tested = self.filled[:_TESTED_CELLS]
        return sum(bool(test(cell)) for cell in tested) > 0.8 * len(tested)

    @functools.cached_property
    def words(self) -> float:
        """In a typical cell."""
        return statistics.median(len(_WORD.findall(cell)) for cell in self.filled[:_TESTED_CELLS])

    @functools.cached_property
    def is_numeric(self) -> bool:
        return self.mostly(readings)

    @functools.cached_property
    def is_date_or_address(self) -> bool:
        return self.mostly(lambda cell: _DATE_OR_ADDRESS.fullmatch(cell.casefold()))

    @functools.cached_property
    def parts(self) -> list[str]:
        """The labels, if each cell were a list of them."""
        return [part for cell in self.filled for part in labelled_text.loose_parts(cell)]

    @property
    def is_prose(self) -> bool:
        return self.words >= _PROSE_WORDS or self.is_named(_TEXT_NAME)

    @property
    def is_yes_or_no(self) -> bool:
        return bool(self.values) and self.values <= labelled_text.TRUTH.keys()

    @property
    def is_bookkeeping(self) -> bool:
        """Whether it is constant, or holds ids, dates, addresses or the names of splits."""
        if len(self.values) < 2 or self.is_date_or_address:
            return True
        if all(map(_PARTS_OF_DATA.fullmatch, self.values)):
            return True
        if self.name == "answer" and self.values <= _VERDICTS:
            return True
        if self.is_named(_INDEX_NAME) or delimited.is_id_name(self.name):
            return not _names_classes(self.name)
        return self.is_named(_DATE_NAME) and not self.is_yes_or_no

    @functools.cached_property
    def may_be_label(self) -> bool:
        """Whether its values repeat, alone or in lists, or are scores."""
        if self.is_numeric and (self.is_named(_SCORE_NAME) or not self.mostly(_is_whole)):
            return True
        if _names_classes(self.name):
            return len(set(self.parts)) < len(self.parts)
        if self.is_named(_TEXT_NAME) and self.words >= _PROSE_WORDS:
            return False
        if 2 * len(self.values) <= len(self.filled):
            return True
        is_list = self.words <= _PROSE_WORDS * len(self.parts) / len(self.filled)
        return is_list and 4 * len(set(self.parts)) <= len(self.parts)

    def votes_for_header(self) -> bool | None:
        """Whether the name is unlike the cells below it. None if they cannot tell."""
        name = tidy_label(self.name).casefold()
        if not name or not self.filled:
            return None
        parts = set(labelled_text.loose_parts(name)) if self.may_be_label else None
        if name in self.values or (parts and parts <= set(map(str.casefold, self.parts))):
            return False
        if self.is_date_or_address or self.is_numeric:
            return not (_DATE_OR_ADDRESS.fullmatch(name) or readings(name))
        return None


def _is_named(name: str, pattern: re.Pattern[str]) -> bool:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)  # as in createdAt
    return len(name.split()) <= 3 and bool(pattern.search(delimited.name_key(spaced)))


def _names_classes(name: str) -> bool:
    """Such as "Kategorie", "intent_id" or "label_text"."""
    return _is_named(re.sub(r"(?i)[\W_]*(id|idx|index|name|text|code)$", "", name), _CLASS_NAME)


def _is_known(cell: str) -> bool:
    """Whether a cell is, as a whole, a name that columns often have."""
    patterns = (_TEXT_NAME, _CLASS_NAME, _SCORE_NAME)
    return any(pattern.match(delimited.name_key(cell)) for pattern in patterns)


def _is_whole(cell: str) -> bool:
    return any(value.is_integer() for value in readings(cell)[:1])


def _plain(cell: Any) -> str:
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        cell = "|".join(cell)
    text = tidy_label(cell[:1000]) if isinstance(cell, str) else ""
    return "" if text.casefold() in labelled_text.NO_LABEL_MARKS and not readings(text) else text


def _sample(table: Table) -> list[_Column]:
    """Rows from all over the table, since it may be sorted by its labels."""
    draw = random.Random(0).random
    rows = heapq.nsmallest(_SAMPLE_ROWS, table.sound_rows(), key=lambda _: draw())
    return [
        _Column(at, name, [_plain(row[at]) for row in rows])
        for at, name in enumerate(table.headings(range(table.width)))
    ]


def _with_true_header(table: Table, options: table_files.Options, roles: list[Role]) -> Table:
    """The reader has taken the first row for a header, which may be an example or a title."""
    if not isinstance(table, table_files.Delimited) or not table.names:
        return table
    for _, cells in table.first_rows[: _MOST_TITLE_ROWS + 1]:
        if len(names := set(filter(_is_known, cells))) > 1:
            if names <= set(table.names):
                return table
            return table_files.read_table(table.path, options, [Role(TEXTS, given=list(names))])
    is_named = any(table.has(name) for role in roles for name in role.given if not name.isdigit())
    if options.header or is_named or _has_header(table):
        return table
    number, cells = table.first_rows[0]
    if delimited.is_title(cells):
        raise UserError(
            f"{table.place(number)}: {quoted(cells[0])} seems to be a title, but no header "
            "follows. Take it out, or give --noheader if it is an example."
        )
    return table_files.read_table(table.path, dataclasses.replace(options, header=False), roles)


def _has_header(table: table_files.Delimited) -> bool:
    columns = _sample(table)
    if delimited.is_numbered_header(table.names):
        return True
    are_short = all(len(_WORD.findall(name)) <= _PROSE_WORDS for name in table.names)
    is_known = any(_is_known(own.name) and own.name.casefold() not in own.values for own in columns)
    if are_short and is_known:
        return True
    votes = {column.votes_for_header() for column in columns} - {None}
    if len(votes) == 1:
        return bool(votes.pop())
    # An example would be the only one of its class. That is unlikely if no other class is rare.
    are_closed = any(min(Counter(own.filled).values(), default=0) >= 5 for own in columns)
    if not votes and (are_short or are_closed):
        return True
    raise UserError(
        f"{table.path}: the first row, which starts with {quoted(table.names[0])}, could be a "
        "header or an example. Give --header or --noheader."
    )


def _pooled(tables: Sequence[Table]) -> list[_Column]:
    """The first table's columns, with the cells of all. Each file may hold a single class."""
    first, *others = tables
    columns = _sample(first)
    for table in others:
        own = _sample(table)
        is_bare = not (first.names and table.names)
        if is_bare and (first.names or table.names or _layout(own) != _layout(columns)):
            raise UserError(
                f"{first.path} and {table.path} seem to have different columns, or only one has a "
                "header. Give both a header with the same names."
            )
        by_name = {delimited.loose_key(column.name): column for column in own}
        for column in columns:
            same = by_name.get(delimited.loose_key(column.name))
            same = same if column.name else dict(enumerate(own)).get(column.position)
            column.cells += same.cells if same else [""] * len(own[0].cells)
    return columns


def _layout(columns: list[_Column]) -> tuple[int, int]:
    """The number of columns, and where the longest cells stand."""
    return len(columns), max(columns, key=lambda column: sum(map(len, column.cells))).position


class Guess(NamedTuple):
    """The tables, each with its true header, and the names or numbers of their columns."""

    tables: list[Table]
    texts: list[str]
    labels: list[str]


def is_needed(table: Table, texts: Role, labels: Role) -> bool:
    """Whether the flags and the usual names leave anything open."""
    found = table.names_for(texts)
    if len(found) == 1 and not texts.given and any(_is_named(n, _HALF_NAME) for n in table.names):
        return True
    return not (found and table.names_for(labels))


def guess(tables: list[Table], options: table_files.Options, texts: Role, labels: Role) -> Guess:
    """Finds the columns of those roles that the tables do not show by name."""
    tables = [_with_true_header(table, options, [texts, labels]) for table in tables]
    first = tables[0]
    columns = _pooled(tables)
    text_columns, label_columns = (
        [columns[first.find(name, role.flag)] for name in first.names_for(role)]
        for role in (texts, labels)
    )
    free = [column for column in columns if column not in text_columns + label_columns]
    usable = [column for column in free if not column.is_bookkeeping]
    repeating = [column for column in usable if column.may_be_label]
    if not text_columns:
        text_columns = _texts(first, usable, repeating, needs_label=not label_columns)
    elif len(text_columns) == 1 and not texts.given:
        halves = [own for own in usable if own.is_named(_HALF_NAME) and own.words > 1]
        if len(halves) == 1:
            text_columns = sorted(text_columns + halves, key=lambda column: column.position)
    if not label_columns:
        candidates = [column for column in repeating if column not in text_columns]
        # A file with a single class gets a message of its own later.
        constant = [own for own in free if len(own.values) == 1 and _names_classes(own.name)]
        label_columns = _labels(first, candidates or constant, free)
    return Guess(tables, _keys(text_columns), _keys(label_columns))


def _keys(columns: list[_Column]) -> list[str]:
    return [column.name or str(column.position) for column in columns]


def _texts(
    table: Table, usable: list[_Column], repeating: list[_Column], needs_label: bool
) -> list[_Column]:
    """One column of words, or two of prose, which are a pair."""
    worded = [column for column in usable if not column.is_numeric and column.words]
    found = [column for column in worded if column not in repeating]
    # Texts may repeat too, as a premise does for each hypothesis, but less than the labels.
    by_variety = sorted(repeating, key=lambda own: (not own.is_numeric, len(own.values)))
    spare = [own for own in (by_variety[1:] if needs_label else by_variety) if own in worded]
    spare = [column for column in spare if not _names_classes(column.name)]
    found += [
        column
        for column in spare
        if column.words > _PROSE_WORDS and 10 * len(column.values) > len(column.filled)
    ]
    if not any(column.is_prose and not _is_aside(column) for column in found):
        found += [column for column in spare[-1:] if column.is_prose and column not in found]

    found = [column for column in found if 2 * len(column.filled) > len(column.cells)]
    found = [column for column in found if not _is_code(column)]
    found = [column for column in found if not _is_aside(column)] or found
    found.sort(key=lambda column: column.position)
    if len(found) == 1 or (len(found) == 2 and all(column.is_prose for column in found)):
        return found
    raise _doubt(table, found, "text", "--text_columns one column, or two for a pair")


def _is_code(column: _Column) -> bool:
    """Such as T-1042 or a hash."""
    return column.mostly(re.compile(r"(?a)[\w#:./-]*\d[\w.-]*").fullmatch)


def _is_aside(column: _Column) -> bool:
    """Whether it holds single words or proper names, which are texts only if nothing else is."""
    if column.is_named(_TEXT_NAME):
        return False
    is_name = column.is_named(_ASIDE_NAME) or column.mostly(str.istitle)
    return column.words <= 1 or (is_name and column.words <= _PROSE_WORDS + 1)


def _labels(table: Table, found: list[_Column], free: list[_Column]) -> list[_Column]:
    """One column, or several with a yes or no for each label."""
    likely = [
        column
        for column in found
        if column.is_yes_or_no or _names_classes(column.name) or not column.is_named(_ASIDE_NAME)
    ]
    if len(likely) > 1 and all(column.is_yes_or_no for column in likely):
        never = [column for column in free if column.values in ({"0"}, {"false"}, {"no"})]
        return sorted(likely + never, key=lambda column: column.position)
    if likely and all(_names_classes(own.name) or own.is_named(_SCORE_NAME) for own in likely):
        found = likely
    named = [column for column in found if not column.is_numeric]
    if len(found) == 2 and len(named) == 1:  # the same classes, by number and by name
        pairs = set(zip(found[0].cells, found[1].cells, strict=True))
        if len(pairs) == len(found[0].values) == len(found[1].values):
            return named
    if len(found) == 1:
        return found
    remedy = "--label_column the one to learn" if found else "--label_column"
    raise _doubt(table, found, "label", remedy)


def _doubt(table: Table, found: list[_Column], role: str, remedy: str) -> UserError:
    if found:
        shown = overview.columns([own.name for own in found], [own.position for own in found])
        finding = f"each of the {shown} could be the {role}."
    else:
        finding = f"no column looks like the {role}. {table.describe_columns()}"
    return UserError(f"{table.path}: {finding} Give {remedy}, by name or by number from 0.")


def problem(
    counts: Mapping[str, int], heading: str, path: str, is_guessed: bool
) -> tuple[str, str]:
    """The problem type that a column of labels shows, and the reason.

    Args:
        counts: The rows of each label cell.
        heading: The column's name, if it has one.
        path: The table, for messages.
        is_guessed: Whether nothing but its cells showed that the column holds the labels.
    """
    if example := labelled_text.find_list(counts, heading, path):
        return MULTI_LABEL, f"a row may have several labels, as in {quoted(example)}"
    cells = [cell for cell in counts if _plain(cell)]
    classes = CLASSIFICATION, f"each row has one of {len(cells):,} classes"
    scores = REGRESSION, f"the labels are scores, with {len(cells):,} different values"
    if labelled_text.are_scores(counts, heading, path):
        return scores
    if not all(map(readings, cells)):
        return classes
    values = [readings(cell)[0] for cell in cells]
    are_many = len(cells) > labelled_text.MOST_NUMBERS_AS_CLASSES
    are_whole = all(map(_is_whole, cells))
    if _is_named(heading, _SCORE_NAME):
        return scores if are_many or not are_whole else classes
    if _names_classes(heading):
        return classes
    if not are_whole and all((4 * value).is_integer() for value in values):  # as half stars are
        return scores
    if is_guessed and (are_many or not are_whole):
        raise UserError(
            f"{path} has {len(cells):,} different labels such as {listed(cells[:3])}, which may be "
            "scores or classes. Give --problem_type=regression, or classification."
        )
    return classes
