"""Read a data set with a directory per class, either at its root or in a directory per split."""

from functools import partial
from pathlib import Path

import numpy as np

from densenet_cli.data.image_directories import (
    is_image_file,
    list_files,
    list_images,
    list_subdirectories,
)
from densenet_cli.data.splits import (
    SPLIT_ALIASES,
    Dataset,
    Split,
    find_split_alias,
    map_splits_to_sources,
)
from densenet_cli.errors import DenseNetError, format_list

#: For the name of each directory at the root, the names of its subdirectories.
DirectoryTree = dict[str, frozenset[str]]


def _create_ambiguity_error(tree: DirectoryTree, alternative: str, hint: str) -> DenseNetError:
    return DenseNetError(
        f"{format_list(tree)} may be classes, or {alternative}.",
        f"{hint} To read them as classes, move them into a new directory named train or test.",
    )


def _find_split_aliases(tree: DirectoryTree) -> dict[str, str]:
    """Map the name of each directory that appears to be a split to its key in `SPLIT_ALIASES`."""
    exact_aliases = {name: name.lower() for name in tree if name.lower() in SPLIT_ALIASES}
    exact_splits = {SPLIT_ALIASES[alias] for alias in exact_aliases.values()}
    contained_aliases = {name: alias for name in tree if (alias := find_split_alias(name))}
    # A longer name, such as seg_test, is a split only if it shares its classes with another split.
    return exact_aliases | {
        name: alias
        for name, alias in contained_aliases.items()
        if SPLIT_ALIASES[alias] not in exact_splits
        and any(len(tree[name] & tree[other]) > 1 for other in contained_aliases if other != name)
    }


def _is_class_named_like_split(root: Path, tree: DirectoryTree, name: str) -> bool:
    """Return whether the only split-like directory `name` is a class, as "train" beside "car"."""
    if not any(list_images(root / other).images for other in tree if other != name):
        return False
    if tree[name]:
        raise _create_ambiguity_error(
            tree,
            f"{name} may be a split",
            "To read that split, name its directory as DATA, or rename the others val and test.",
        )
    return True


def _check_distinct_classes(root: Path, tree: DirectoryTree) -> None:
    """Refuse directories that share their subdirectories, which may then be the real classes."""
    if len(tree) < 2:
        return
    shared_names = frozenset.intersection(*tree.values())
    if len(shared_names) < 2:
        return
    if any(is_image_file(path) for name in tree for path in list_files(root / name)):
        return
    has_inner_splits = any(name.lower() in SPLIT_ALIASES for name in shared_names)
    alternative = "have the splits" if has_inner_splits else "splits with the classes"
    raise _create_ambiguity_error(
        tree,
        f"{alternative} {format_list(sorted(shared_names))}",
        "Splits are directories named train, val and test, which contain the class directories.",
    )


def _find_split_directories(root: Path, tree: DirectoryTree) -> dict[str, str]:
    """Map each split to its directory's name. The result is empty if they are classes."""
    aliases = _find_split_aliases(tree)
    if len(aliases) == 1 and _is_class_named_like_split(root, tree, next(iter(aliases))):
        aliases = {}
    if not aliases:
        _check_distinct_classes(root, tree)
    return map_splits_to_sources(aliases.items())


def read_class_directories(root: Path) -> Dataset:
    tree = {
        directory.name: frozenset(path.name for path in list_subdirectories(directory))
        for directory in list_subdirectories(root)
    }
    split_directories = _find_split_directories(root, tree)
    if not split_directories:
        return Dataset(str(root), "folders", {"all": partial(_read_split, "all", root)})
    if split_directories.keys() > {"test"} and not tree[split_directories["test"]]:
        del split_directories["test"]  # A competition's test images, whose labels are withheld.
    skipped_count = len(list_files(root))
    for name in tree.keys() - split_directories.values():
        listing = list_images(root / name)
        skipped_count += len(listing.images) + listing.skipped_count
    split_readers = {
        split_name: partial(_read_split, split_name, root / name)
        for split_name, name in split_directories.items()
    }
    return Dataset(str(root), "folders", split_readers, skipped_count)


def _read_split(name: str, directory: Path) -> Split:
    listings = {path.name: list_images(path) for path in list_subdirectories(directory)}
    # A directory that only collects training runs is not a class.
    images_by_class = {
        class_name: listing.images
        for class_name, listing in listings.items()
        if listing.images or not listing.run_count
    }
    if not images_by_class:
        raise DenseNetError(
            "contains neither class directories nor a label file that names its images.",
            "Put each class's images in a directory named after it, or list them in a CSV file.",
            directory,
        )
    image_counts = [len(images) for images in images_by_class.values()]
    return Split(
        name,
        [path for images in images_by_class.values() for path in images],
        np.repeat(np.arange(len(images_by_class)), image_counts),
        tuple(images_by_class),
        len(list_files(directory)) + sum(listing.skipped_count for listing in listings.values()),
    )
