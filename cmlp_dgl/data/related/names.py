"""What a column's name, or a table's, says about the entities that it identifies."""

import re
from functools import cache

from cmlp_dgl.data.tables.entities import split_name_words
from cmlp_dgl.data.tables.kind_inference import is_id_name

type Stem = tuple[str, ...]  # a name's words, without id words and plural endings

_ID_WORDS = frozenset("id key uuid guid idx pk fk sk".split())
_CODE_WORDS = frozenset("code no nr num number ref".split())  # id words only at the end of a name
_GENERIC_TABLE_WORDS = frozenset(
    "dim fact tbl table dataset data raw info export list master train training labeled".split()
)


def _remove_plural(word: str) -> str:
    """Return a form that a word shares with its plural, such as "cit" for city and cities."""
    return re.sub(r"(?<=..)[eisy]+$", "", word)


def _parse_word_set(text: str) -> frozenset[str]:
    return frozenset(map(_remove_plural, text.split()))


# Long-lived objects. Their own dates are attributes, and do not date the rows that refer to them.
_ENTITY_WORDS = _parse_word_set(
    """
    user uid customer client member account person employee patient subject student player driver
    merchant seller vendor supplier company store shop site product item sku article device card ip
    ad advertiser campaign publisher machine vehicle
    """
)
# Roles, which an entity of any type may have.
_ROLE_WORDS = _parse_word_set(
    """
    sender receiver recipient payer payee beneficiary buyer seller author owner creator by assignee
    follower followee from to source src target dst origin dest destination winner loser
    """
)
# Properties that unrelated rows share.
_PROPERTY_WORDS = _parse_word_set(
    """
    status state type kind class category level tier grade priority severity phase result outcome
    reason method mode channel gender sex currency language color size flag label rating score rank
    position age amount price quantity count hour day weekday week month quarter year
    """
)


@cache
def _parse_name(name: str) -> tuple[Stem, str]:
    """Return the stem of `name`, and its id word or ""."""
    words = split_name_words(name)
    if words and (match := re.fullmatch(r"(.{4,})(id|key)", words[-1])) and words[-1] != "uuid":
        words[-1:] = match.groups()
    id_word = next((word for word in words if word in _ID_WORDS), "")
    if not id_word and words and words[-1] in _CODE_WORDS:
        id_word = words[-1]
    if id_word:  # user_id_from names a user, and so does id_user
        index = words.index(id_word)
        words = words[:index] or words[index + 1 :]
    if len(words) > 1 and len(words[0]) == 1:  # a table's prefix, as in o_custkey
        del words[0]
    return tuple(map(_remove_plural, words)), id_word


def get_stem(column_name: str) -> Stem:
    """Return ("owner", "user") for OwnerUserId, and () for id."""
    return _parse_name(column_name)[0]


def get_table_stem(table_name: str) -> Stem:
    """Return ("customer",) for customers, dim_customer or customers_2024."""
    words = split_name_words(table_name)
    return tuple(_remove_plural(word) for word in words if word not in _GENERIC_TABLE_WORDS)


def has_id_word(name: str) -> bool:
    """Return whether `name` says that it holds ids, as user_id, userid and id_user do."""
    return is_id_name(name) or _parse_name(name)[1] in _ID_WORDS


def may_name_ids(name: str) -> bool:
    """Return whether `name` has an id word, or is like order_no or user."""
    stem, id_word = _parse_name(name)
    return has_id_word(name) or bool(stem and id_word) or (is_entity(stem) and not is_plural(name))


def is_plural(name: str) -> bool:
    """Return whether `name` ends like a plural, which suggests a count and not an id."""
    return bool(re.search(r"[^su]s$", name.lower()))


def is_entity(stem: Stem) -> bool:
    """Return whether `stem` names long-lived objects, such as users or products."""
    return not _ENTITY_WORDS.isdisjoint(stem[-1:])


def is_role(stem: Stem) -> bool:
    """Return whether `stem` names a role, such as sender, and so no type of entity."""
    return not _ROLE_WORDS.isdisjoint(stem[-1:])


def is_property(stem: Stem) -> bool:
    """Return whether `stem` names a property, such as a status or an hour."""
    return not _PROPERTY_WORDS.isdisjoint(stem[-1:])


def has_suffix(stem: Stem, suffix: Stem) -> bool:
    """Return whether the last words of `stem` spell `suffix`, wherever its words are divided."""
    return any("".join(stem[index:]) == "".join(suffix) for index in range(len(stem)))


def is_abbreviation(stem: Stem, full_stem: Stem) -> bool:
    """Return whether `stem` shortens `full_stem`: cust for customer, or tag for article_tag."""
    is_prefix = len(stem) == len(full_stem) == 1 and full_stem[0].startswith(stem[0])
    return has_suffix(full_stem, stem) or (is_prefix and len(stem[0]) >= 4 and not is_entity(stem))
