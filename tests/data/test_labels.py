"""Class lists are read in the formats in which they are typed and published."""

import pytest

from densenet_cli.data.labels import read_class_list
from densenet_cli.errors import DenseNetError


@pytest.mark.parametrize(
    "text",
    [
        "café\ntench, Tinca tinca\n",
        "\ufeffcafé\r\ntench, Tinca tinca",
        "café\rtench, Tinca tinca\r",
        "\n  cafe\u0301 \t\n\ntench, Tinca tinca\n\n",
        "index\tsynset\tname\n1\tn2\ttench, Tinca tinca\n0\tn1\tcafé\n",
    ],
)
def test_line_endings_and_whitespace_do_not_matter(tmp_path, text):
    (tmp_path / "labels").write_bytes(text.encode())
    assert [names[-1] for names in read_class_list(tmp_path / "labels", 2)] == [
        "café",
        "tench, Tinca tinca",
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("café\ntea".encode("cp1252"), "UTF-8"),
        ("cat\ndog".encode("utf-16"), "UTF-8"),
        ("cat\ndog".encode("utf-16-le"), "UTF-8"),
        (b"cat,dog", "names 1 classes, but there are 2"),
        (b"1\tcat\n2\tdog", "each index from 0"),
    ],
)
def test_invalid_list_names_cause(tmp_path, data, cause):
    (tmp_path / "labels").write_bytes(data)
    with pytest.raises(DenseNetError, match=cause):
        read_class_list(tmp_path / "labels", 2)


@pytest.mark.parametrize(
    "text",
    [
        "n01440764 tench, Tinca tinca\nn01443537 goldfish\n",
        "index,name\r\n1,goldfish\r\n0,tench\r\n",
        '0; "tench"\n1; goldfish',
        '["tench", "goldfish"]',
        '{"1": ["n01443537", "goldfish"], "0": ["n01440764", "tench"]}',
        '{"id2label": {"0": "tench", "1": "goldfish"}, "depth": 3}',
        '{"goldfish": 1, "tench": 0}',
    ],
)
def test_published_list_format(tmp_path, text):
    (tmp_path / "list").write_text(text)
    names = read_class_list(tmp_path / "list", 2)
    assert [aliases[-1] for aliases in names] == ["tench", "goldfish"]
    assert ("n01440764" in names[0]) == ("n014" in text)


def test_names_with_numbers_and_commas_are_not_split(tmp_path):
    (tmp_path / "list").write_text("1,2-diol\n2,3-diol\n")
    assert read_class_list(tmp_path / "list", 2) == [("1,2-diol",), ("2,3-diol",)]
