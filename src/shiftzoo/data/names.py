"""Normalization, matching and integer encoding of the names of classes, domains, units and splits."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal

import numpy as np

from shiftzoo.runtime.errors import ShiftzooError, build_unknown_name_error

NO_TEST_SPLIT = "none"

_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+)?")
# An integer that was formatted as a float. Three zeros are excluded, because 1.000 may mean one thousand.
_INTEGRAL_FLOAT_PATTERN = re.compile(r"(0|-?[1-9]\d*)[.,](0{1,2}|0{4,})")
_SCIENTIFIC_PATTERN = re.compile(r"-?\d\.\d+[eE]\+0\d")
_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_MAX_TYPO_FRACTION = 0.1  # a second spelling with a smaller fraction of a name's rows is a typo

_SPLIT_WORD_PATTERN = re.compile(
    r"(?<![a-z])(train|val|test|dev)(?:ing|id|idation)?(?:[ _-]?(?:set|split|data|images))?(?![a-z])"
)
_SPLIT_KIND_ALIASES = {"val": "validation", "dev": "validation"}
_MAX_LISTED_SPLIT_COUNT = 20


def normalize_name(name: str) -> str:
    """Normalize whitespace, Unicode composition, full-width characters and float formatting, such as 7.0 for 7."""
    name = unicodedata.normalize("NFC", name).translate(_FULL_WIDTH_TO_ASCII)
    name = " ".join(name.split())
    if _SCIENTIFIC_PATTERN.fullmatch(name):
        name = str(float(name))
    integral_match = _INTEGRAL_FLOAT_PATTERN.fullmatch(name)
    return integral_match[1] if integral_match else name


def compute_name_key(name: str) -> str:
    """Compute the normalized, case-insensitive key by which `name` is compared."""
    return normalize_name(name).casefold()


def normalize_unit(name: str) -> str:
    """Compute the key by which a unit is matched between tables. A spreadsheet saves patient 007 as 7."""
    key = compute_name_key(name)
    if not key.isdecimal():
        return key
    return key.lstrip("0") or "0"


def find_case_variant_keys(names: Iterable[str]) -> set[str]:
    """Find the keys that several of the distinct `names` have in common, such as that of "a" and "A"."""
    key_counts = Counter(map(compute_name_key, names))
    return {key for key, count in key_counts.items() if count > 1}


def _compute_match_key(name: str, case_sensitive_keys: Collection[str]) -> str:
    """Compute the key of `name`, but preserve its letter case if that key is in `case_sensitive_keys`."""
    key = compute_name_key(name)
    return normalize_name(name) if key in case_sensitive_keys else key


def match_names(names: Sequence[str], known_names: Sequence[str]) -> np.ndarray:
    """Return the index of each of `names` in `known_names`, or -1 where there is no match.

    Letter case is ignored, except for a name that either list contains in two cases. A number that a spreadsheet has
    reformatted, such as 7 for 007, matches a known name of equal value, if that name is unique and unmatched.
    """
    case_sensitive_keys = find_case_variant_keys(names) | find_case_variant_keys(known_names)
    code_by_key = {_compute_match_key(name, case_sensitive_keys): code for code, name in enumerate(known_names)}
    keys = [_compute_match_key(name, case_sensitive_keys) for name in names]
    codes = np.array([code_by_key.get(key, -1) for key in keys], dtype=np.int64)
    if (codes >= 0).all():
        return codes

    matched_codes = set(codes.tolist())
    codes_by_value = defaultdict(list)
    for key, code in code_by_key.items():
        if _NUMBER_PATTERN.fullmatch(key):
            codes_by_value[Decimal(key)].append(code)
    for index in np.flatnonzero(codes < 0).tolist():
        normalized_name = normalize_name(names[index])
        if not _NUMBER_PATTERN.fullmatch(normalized_name):
            continue
        candidates = codes_by_value[Decimal(normalized_name)]
        if len(candidates) == 1 and candidates[0] not in matched_codes:
            codes[index] = candidates[0]
    return codes


def find_case_sensitive_keys(
    labels: Sequence[str], domains: np.ndarray, is_case_intentional: bool, known_keys: Collection[str]
) -> set[str]:
    """Find the keys whose case variants are distinct classes, as "a" and "A" are when one domain contains both.

    Args:
        labels: Each row's label.
        domains: Each row's domain code.
        is_case_intentional: True for directory names. Labels that were typed into a table may differ by a typo.
        known_keys: Keys that are already known to be case-sensitive.

    Raises:
        ShiftzooError: If a typed word is frequent in two cases in every domain that contains it, which is ambiguous.
    """
    # By key, then by domain: the row count of each spelling.
    spelling_counts: dict[str, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    row_counts = Counter(zip(labels, domains.tolist(), strict=True))
    for (label, domain), row_count in row_counts.items():
        spelling_counts[compute_name_key(label)][domain][normalize_name(label)] += row_count

    case_sensitive_keys = set()
    for key, counts_by_domain in spelling_counts.items():
        mixed_counts = [counts for counts in counts_by_domain.values() if len(counts) > 1]
        ambiguous_counts = [counts for counts in mixed_counts if _has_frequent_second_spelling(counts)]
        is_single_letter = len(key) == 1
        if key in known_keys or (mixed_counts and is_case_intentional) or (ambiguous_counts and is_single_letter):
            case_sensitive_keys.add(key)
        elif len(ambiguous_counts) == len(counts_by_domain):
            first_spelling, second_spelling = sorted(ambiguous_counts[0])[:2]
            raise ShiftzooError(
                f"Every domain has both of the labels {first_spelling!r} and {second_spelling!r}. If they are one "
                "class, spell them identically. If they are two, rename one."
            )
    return case_sensitive_keys


def _has_frequent_second_spelling(spelling_counts: Counter[str]) -> bool:
    """Return whether the second most frequent of two or more spellings has too many rows to be a typo."""
    _, second_count = spelling_counts.most_common()[1]
    return second_count >= _MAX_TYPO_FRACTION * spelling_counts.total()


def encode_names(
    values: Sequence[str], kind: str, notes: list[str], case_sensitive_keys: Collection[str] = ()
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Encode `values` as integers, merging the spellings of a name under the most frequent one.

    Args:
        values: Each row's name.
        kind: What the values name, such as "class" or "domain". Classes are ordered by `sort_class_names`.
        notes: A list to which a warning is appended for each name with several spellings.
        case_sensitive_keys: The keys whose case variants are not merged.

    Returns:
        Each value's code, and each code's name.
    """
    value_counts = Counter(values)
    spellings_by_key: dict[str, list[str]] = defaultdict(list)
    for value in sorted(value_counts, key=lambda value: (-value_counts[value], value)):
        spellings_by_key[_compute_match_key(value, case_sensitive_keys)].append(value)

    spellings_by_name = {}
    for spellings in spellings_by_key.values():
        name = normalize_name(spellings[0]) if len(spellings) > 1 else spellings[0].strip()
        spellings_by_name[name] = spellings

    names = sort_class_names(spellings_by_name) if kind == "class" else sorted(spellings_by_name)
    code_by_value = {}
    for code, name in enumerate(names):
        spellings = spellings_by_name[name]
        code_by_value.update(dict.fromkeys(spellings, code))
        if len(spellings) > 1:
            notes.append(f"Read {', '.join(map(repr, spellings))} as one {kind}, {name!r}.")
    return np.array([code_by_value[value] for value in values], dtype=np.int64), tuple(names)


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Sort `names` numerically if all are numbers, and otherwise lexicographically."""
    sorted_names = sorted(names)
    if all(map(_NUMBER_PATTERN.fullmatch, sorted_names)):
        sorted_names.sort(key=float)
    return sorted_names


def encode_values(values: Iterable[object]) -> np.ndarray:
    """Encode hashable `values` as consecutive integers, in order of first appearance."""
    code_by_value: dict[object, int] = {}
    return np.array([code_by_value.setdefault(value, len(code_by_value)) for value in values], dtype=np.int64)


def classify_split(name: str, allows_affix: bool = False) -> str | None:
    """Classify `name` as "train", "validation" or "test", or return None if it names no split or is ambiguous.

    With `allows_affix`, the split word may be a part of `name`, as in "id_test".
    """
    key = compute_name_key(name)
    if not allows_affix and not _SPLIT_WORD_PATTERN.fullmatch(key):
        return None
    kinds = {_SPLIT_KIND_ALIASES.get(word, word) for word in _SPLIT_WORD_PATTERN.findall(key)}
    if kinds == {"train", "validation"}:
        return "train"
    return kinds.pop() if len(kinds) == 1 else None


def find_split_directories(has_subdirectories: Mapping[str, bool]) -> set[str]:
    """Find the sibling directories that are splits. The keys of `has_subdirectories` are the names of all siblings."""
    kind_by_name = {name: classify_split(name, allows_affix=True) for name in has_subdirectories}
    affix_by_name = {
        name: _SPLIT_WORD_PATTERN.sub("", compute_name_key(name)) for name, kind in kind_by_name.items() if kind
    }
    affix_counts = Counter(affix_by_name.values())
    train_affixes = {affix for name, affix in affix_by_name.items() if kind_by_name[name] == "train"}

    split_names = {name for name in has_subdirectories if classify_split(name)}
    has_plain_train_split = "" in train_affixes
    for name, affix in affix_by_name.items():
        # seg_train and seg_test are splits, because only the split word differs. train_station and test_track are not.
        has_train_affix = affix in train_affixes and affix_counts[affix] > 1
        if has_train_affix or (has_plain_train_split and has_subdirectories[name]):
            split_names.add(name)

    kinds = {kind_by_name[name] for name in split_names}
    has_train_and_other = "train" in kinds and len(kinds) > 1
    has_nested_split = any(has_subdirectories[name] for name in split_names)
    if len(split_names) == len(has_subdirectories):
        is_split_level = has_train_and_other or has_nested_split
    else:
        is_split_level = has_train_and_other and has_nested_split
    return split_names if is_split_level else set()


def find_test_rows(splits: Sequence[str], test_split: str | None) -> np.ndarray:
    """Return a mask of the rows that are in a test split.

    Args:
        splits: Each row's split name.
        test_split: The comma-separated names of the test splits, `NO_TEST_SPLIT`, or None to infer them.
    """
    split_names = sorted(name for name in set(splits) if name.strip())
    test_names = _infer_test_splits(split_names) if test_split is None else _parse_test_splits(test_split, split_names)
    return np.array([name in test_names for name in splits], dtype=bool)


def _infer_test_splits(split_names: list[str]) -> set[str]:
    """Return those of `split_names` that are test splits. Raise `ShiftzooError` if any cannot be classified."""
    kind_by_name = {name: classify_split(name, allows_affix=True) for name in split_names}
    unclassified_names = [name for name, kind in kind_by_name.items() if kind is None]
    if unclassified_names:
        listed_names = ", ".join(map(repr, split_names[:_MAX_LISTED_SPLIT_COUNT]))
        raise ShiftzooError(
            f"The splits are {listed_names}, and it is not clear which are for testing. Name those, as in "
            f"`test_split={unclassified_names[-1]!r}`, or pass `test_split={NO_TEST_SPLIT!r}` to train on all."
        )
    return {name for name, kind in kind_by_name.items() if kind == "test"}


def _parse_test_splits(test_split: str, split_names: list[str]) -> set[str]:
    """Return those of `split_names` that `test_split` lists. Raise `ShiftzooError` if it lists any other name."""
    test_keys = {compute_name_key(name) for name in test_split.split(",")} - {NO_TEST_SPLIT}
    unknown_keys = test_keys - set(map(compute_name_key, split_names))
    if unknown_keys:
        raise build_unknown_name_error("split in `test_split=`:", min(unknown_keys), [*split_names, NO_TEST_SPLIT])
    return {name for name in split_names if compute_name_key(name) in test_keys}
