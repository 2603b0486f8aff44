"""Infer the role of each level of a directory tree: split, domain, class or unit.

`detect_layout` applies these rules in order:

1. `_remove_common_prefix`: leading directories that contain all of the data have no role.
2. `_remove_splits`: `train`, `val` and `test` are splits, at any of the first three levels.
3. `_remove_redundant_levels`: a level with a single name, such as `images`, has no role.
4. `_find_class_depth`: classes are the second level if its names recur across domains, and otherwise the first.
5. `_has_units`: the directories below a class are units.

`parse_layout` takes the levels from the user's `layout` argument, and applies only rule 2.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from shiftzoo.data.names import classify_split, compute_name_key, find_split_directories, match_names
from shiftzoo.readers.listing import IMAGE_DIRECTORY_NAME, DirectoryParts, Listing
from shiftzoo.runtime.errors import ShiftzooError, require_choice

_LEVEL_ROLES = ("split", "domain", "class", "unit")
_IGNORED_LEVEL = "-"
_MAX_SPLIT_DEPTH = 3
# The split of a directory that is a sibling of the split directories. It is also the reason for skipping it.
_OUTSIDE_SPLITS = "beside the directories of the splits, and in none of them"

# For each directory that holds images, the components of its path that no rule has consumed yet.
_RemainingParts = dict[DirectoryParts, DirectoryParts]


@dataclass(frozen=True)
class Layout:
    """The interpretation of a directory tree.

    Attributes:
        levels: The role of each level, as reported to the user.
        annotations: For each directory of images, a mapping from role to name, such as {"class": "dog"}.
        skip_reasons: The reason for excluding each directory that is not in `annotations`.
    """

    levels: tuple[str, ...]
    annotations: dict[DirectoryParts, dict[str, str]]
    skip_reasons: dict[DirectoryParts, str]

    def __str__(self) -> str:
        return "/".join([*self.levels, "image"])

    def get_name(self, directory: DirectoryParts, role: str) -> str:
        """Return the name that `directory` has for `role`, or an empty string if it has none."""
        return self.annotations.get(directory, {}).get(role, "")


def detect_layout(listing: Listing, one_domain: bool | None, known_classes: Sequence[str] = ()) -> Layout:
    """Infer the layout of `listing`. With `one_domain=None`, a tree without a domain level is a single domain."""
    prefix, remaining_parts = _remove_common_prefix(listing)
    splits, remaining_parts = _remove_splits(remaining_parts)
    prefix_split = next(filter(classify_split, prefix), "")
    if prefix_split:
        splits = {directory: split or prefix_split for directory, split in splits.items()}
    image_counts = _count_training_images(listing, splits)
    remaining_parts = _remove_redundant_levels(remaining_parts, image_counts)
    prefix_domain = next((name for name in reversed(prefix) if not classify_split(name)), "")
    class_depth = _find_class_depth(
        listing,
        remaining_parts,
        image_counts,
        one_domain=one_domain,
        allows_single_domain=one_domain is None or bool(prefix_domain) or all(splits.values()),
        known_classes=known_classes,
    )

    levels = ["domain" if depth == 0 else _IGNORED_LEVEL for depth in range(class_depth)]
    levels.append("class")
    if _has_units(remaining_parts, class_depth):
        levels.append("unit")
    layout = _build_layout(remaining_parts, splits, levels)
    if class_depth == 0 and prefix_domain and not one_domain:
        annotations = {directory: names | {"domain": prefix_domain} for directory, names in layout.annotations.items()}
        return replace(layout, annotations=annotations)
    return layout


def parse_layout(listing: Listing, pattern: str) -> Layout:
    """Apply `pattern`, the user's `layout` argument such as "domain/class", to `listing`."""
    levels = pattern.strip("/ ").lower().removesuffix("/image").split("/")
    for level in levels:
        require_choice("level in `layout=`:", level, (*_LEVEL_ROLES, _IGNORED_LEVEL))
    if any(levels.count(role) > 1 for role in _LEVEL_ROLES):
        raise ShiftzooError(f"`layout={pattern!r}` names a level twice. Use - for a level that means nothing.")
    remaining_parts = {directory: directory for directory in listing.image_names}
    splits = dict.fromkeys(remaining_parts, "")
    if "split" not in levels:
        splits, remaining_parts = _remove_splits(remaining_parts)
    layout = _build_layout(remaining_parts, splits, levels)
    if not layout.annotations:
        example_path = next(listing.iterate_paths())
        raise ShiftzooError(
            f"`layout={pattern!r}` has more levels than {example_path}, or any other image, lies below."
        )
    return layout


def _build_layout(
    remaining_parts: _RemainingParts, splits: Mapping[DirectoryParts, str], levels: Sequence[str]
) -> Layout:
    """Assign the roles in `levels` to each directory's remaining parts. Skip a directory that has too few."""
    required_depth = max((index + 1 for index, role in enumerate(levels) if role in ("domain", "class")), default=0)
    annotations = {}
    skip_reasons = {}
    for directory, parts in remaining_parts.items():
        if splits[directory] == _OUTSIDE_SPLITS:
            skip_reasons[directory] = _OUTSIDE_SPLITS
        elif len(parts) < required_depth:
            skip_reasons[directory] = "not inside a class directory"
        else:
            annotations[directory] = {"split": splits[directory], **dict(zip(levels, parts, strict=False))}
    if "split" not in levels and any(splits.values()):
        levels = ["split", *levels]
    return Layout(levels=tuple(levels), annotations=annotations, skip_reasons=skip_reasons)


def _remove_common_prefix(listing: Listing) -> tuple[DirectoryParts, _RemainingParts]:
    """Return the longest common prefix that leaves each directory at least one part, and the parts after it."""
    directories = listing.image_names.keys()
    depth = 0
    while all(len(parts) > depth + 1 for parts in directories) and len({parts[depth] for parts in directories}) == 1:
        depth += 1
    prefix = next(iter(directories))[:depth]
    return prefix, {parts: parts[depth:] for parts in directories}


def _remove_splits(remaining_parts: _RemainingParts) -> tuple[dict[DirectoryParts, str], _RemainingParts]:
    """Return each directory's split, or an empty string, and its other parts.

    Split directories may be at the top level, inside a domain or inside a class.
    """
    split_names_by_parent = _find_split_names(remaining_parts)
    splits = {}
    other_parts = {}
    for directory, parts in remaining_parts.items():
        splits[directory] = ""
        other_parts[directory] = parts
        for depth, name in enumerate(parts[:_MAX_SPLIT_DEPTH]):
            if split_names := split_names_by_parent[parts[:depth]]:
                splits[directory] = name if name in split_names else _OUTSIDE_SPLITS
                other_parts[directory] = parts[:depth] + parts[depth + 1 :]
                break
    return splits, other_parts


def _find_split_names(remaining_parts: _RemainingParts) -> dict[DirectoryParts, set[str]]:
    """Return the names of the split directories in each parent, down to `_MAX_SPLIT_DEPTH`."""
    is_deep_by_parent: dict[DirectoryParts, dict[str, bool]] = defaultdict(dict)
    for parts in remaining_parts.values():
        for depth, name in enumerate(parts[:_MAX_SPLIT_DEPTH]):
            # A leaf directory near the root may be a class that is named `train`, so depth is evidence for a split.
            is_deep = len(parts) > depth + 1 or depth == _MAX_SPLIT_DEPTH - 1
            is_deep_by_name = is_deep_by_parent[parts[:depth]]
            is_deep_by_name[name] = is_deep_by_name.get(name, False) or is_deep
    return {parent: find_split_directories(is_deep_by_name) for parent, is_deep_by_name in is_deep_by_parent.items()}


def _count_training_images(listing: Listing, splits: Mapping[DirectoryParts, str]) -> dict[DirectoryParts, int]:
    """Count the images in each training or validation directory, or in every directory if there is no such one.

    A test split often has no class level, so it must not influence the layout.
    """
    image_counts = {
        directory: len(listing.image_names[directory])
        for directory, split in splits.items()
        if split != _OUTSIDE_SPLITS and classify_split(split, allows_affix=True) != "test"
    }
    return image_counts or {directory: len(file_names) for directory, file_names in listing.image_names.items()}


def _remove_redundant_levels(
    remaining_parts: _RemainingParts, image_counts: Mapping[DirectoryParts, int]
) -> _RemainingParts:
    """Remove each level whose directories repeat their parents' names or all have the same name.

    A last level with a single name is kept as the only class, unless the name is generic, such as `images`.
    """
    max_depth = max(map(len, remaining_parts.values()))
    for depth in reversed(range(max_depth)):
        paths = [remaining_parts[directory] for directory in image_counts if len(remaining_parts[directory]) > depth]
        if 2 * len(paths) <= len(image_counts):
            continue
        is_last = all(len(parts) == depth + 1 for parts in paths)
        is_constant = len({parts[depth] for parts in paths}) == 1
        is_class = is_last and not IMAGE_DIRECTORY_NAME.fullmatch(paths[0][depth])
        is_repeated = depth > 0 and all(parts[depth] == parts[depth - 1] for parts in paths)
        if is_repeated or (is_constant and not is_class):
            remaining_parts = {
                directory: parts[:depth] + parts[depth + 1 :] for directory, parts in remaining_parts.items()
            }
    return remaining_parts


def _find_class_depth(
    listing: Listing,
    remaining_parts: _RemainingParts,
    image_counts: Mapping[DirectoryParts, int],
    *,
    one_domain: bool | None,
    allows_single_domain: bool,
    known_classes: Sequence[str],
) -> int:
    """Return 0 for class/image, 1 for domain/class/image, or any depth at which `known_classes` occur.

    If there is no evidence of a domain level, return 0 with `allows_single_domain`, and raise without it.
    """

    def has_min_depth(min_depth: int) -> bool:
        """Return whether most images are at least `min_depth` levels deep."""
        deep_counts = (
            count for directory, count in image_counts.items() if len(remaining_parts[directory]) >= min_depth
        )
        return 2 * sum(deep_counts) > sum(image_counts.values())

    if not has_min_depth(1):
        raise ShiftzooError(
            f"{listing.root} has no labels: its images, such as {next(listing.iterate_paths()).name}, are in no class "
            "directories, and no table names them. Lay them out as domain/class/image.jpg, or add a table of path "
            "and label."
        )
    if one_domain:
        return 0
    if known_classes:
        known_depth = _find_known_class_depth(remaining_parts, known_classes)
        if known_depth is not None:
            return known_depth
    if not has_min_depth(2):
        if allows_single_domain:
            return 0
        example_path = min(listing.iterate_paths(), key=lambda path: len(path.parts))
        raise ShiftzooError(
            f"Expected {listing.root}/domain/class/image.jpg, but found {example_path}. "
            "For class/image.jpg from a single domain, pass `one_domain=True`."
        )
    nested_paths = [remaining_parts[directory] for directory in image_counts if len(remaining_parts[directory]) > 1]
    parent_child_pairs = {(parts[0], compute_name_key(parts[1])) for parts in nested_paths}
    has_recurring_child = len({child for _, child in parent_child_pairs}) < len(parent_child_pairs)
    has_single_parent = len({parent for parent, _ in parent_child_pairs}) == 1
    if has_recurring_child or has_single_parent:
        return 1
    if allows_single_domain:
        return 0
    parent, child = nested_paths[0][:2]
    raise ShiftzooError(
        f"No name at the second level of {listing.root} occurs in two directories of the first. If {parent!r} is a "
        f"class and {child!r} a patient or specimen, pass `one_domain=True`. If {parent!r} is a domain and {child!r} "
        "a class, pass `layout='domain/class'`."
    )


def _find_known_class_depth(remaining_parts: _RemainingParts, known_classes: Sequence[str]) -> int | None:
    """Return the depth with the most names in `known_classes`, or None. A tie goes to the depth nearest to 1."""
    depth_name_pairs = {(depth, name) for parts in remaining_parts.values() for depth, name in enumerate(parts)}
    match_counts = Counter(depth for depth, name in depth_name_pairs if match_names([name], known_classes)[0] >= 0)
    return min(match_counts, key=lambda depth: (-match_counts[depth], abs(depth - 1)), default=None)


def _has_units(remaining_parts: _RemainingParts, class_depth: int) -> bool:
    """Return whether some class directory has several subdirectories."""
    unit_directories = {parts[: class_depth + 2] for parts in remaining_parts.values() if len(parts) > class_depth + 1}
    class_directories = {parts[:-1] for parts in unit_directories}
    return len(class_directories) < len(unit_directories)
