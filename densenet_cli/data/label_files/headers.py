"""What a column's header suggests about its role."""

import re
from collections.abc import Iterable

from densenet_cli.data.labels import split_words

_LABEL_WORD = r"(labels?|class(es)?|targets?|category|categories|diagnosis|dx|findings?|grade)"
_LABEL_HEADER = re.compile(rf"(.* )?{_LABEL_WORD}( ?(ids?|index|names?))?")
_METADATA_WORDS = frozenset(
    {"age", "sex", "gender", "race", "ethnicity", "weight", "bmi"}
    | {"id", "uid", "index", "patient", "subject", "study", "follow", "fold"}
    | {"view", "frontal", "lateral", "ap", "pa", "projection", "position", "laterality"}
    | {"date", "time", "year", "hospital", "site", "source", "dataset", "license"}
    | {"file", "filename", "path", "url", "width", "height", "size", "spacing"}
    | {"note", "notes", "comment", "comments", "remark", "remarks", "description"}
)
# A 0/1 column needs an exact match, because "date" or "index finger" can be a class.
_METADATA_HEADER = re.compile(r"(patient )?(sex|gender|age|id)|index|k? ?fold|follow up")
_UNNAMED_HEADER = re.compile(r"|Unnamed: \d+(\.\d+)?")


def _join_words(header: str) -> str:
    return " ".join(split_words(header))


def is_unnamed(header: str) -> bool:
    """Return whether `header` is that of pandas' index column."""
    return bool(_UNNAMED_HEADER.fullmatch(header))


def suggests_label(header: str) -> bool:
    """Return whether `header` ends in a word for a label, as "Finding Labels" and "ClassId" do."""
    return bool(_LABEL_HEADER.fullmatch(_join_words(header)))


def is_label_word(header: str) -> bool:
    """Return whether `header` is nothing but a word for a label, such as "target"."""
    return bool(re.fullmatch(_LABEL_WORD, header.lower()))


def suggests_metadata(header: str) -> bool:
    """Return whether a word of `header` describes the patient, the acquisition or the file."""
    return not _METADATA_WORDS.isdisjoint(split_words(header))


def is_metadata_header(header: str) -> bool:
    """Return whether `header` as a whole is a metadata field, such as "Patient Sex"."""
    is_numbered = any(map(str.isdigit, header))  # As the classes id1 and id2 are.
    return not is_numbered and bool(_METADATA_HEADER.fullmatch(_join_words(header)))


def suggests_image(header: str) -> bool:
    return not {"image", "img", "file", "filename", "path"}.isdisjoint(split_words(header))


def suggests_identifier(header: str) -> bool:
    """Return whether a column of numbers under `header` can be the images' names."""
    return suggests_image(header) or not {"id", "index", "name"}.isdisjoint(split_words(header))


def suggests_derived_image(header: str) -> bool:
    """Return whether `header` names a mask or a thumbnail, and not the image itself."""
    return not {"mask", "segmentation", "thumbnail"}.isdisjoint(split_words(header))


def is_model_output(headers: Iterable[str]) -> bool:
    """Return whether `headers` are those of a CSV file that `predict` or `eval` wrote."""
    names = {header.partition(":")[0] for header in headers}
    return "probability" in names and not names.isdisjoint({"prediction", "rank"})
