"""The manual's examples run, its pasted output is real, and it documents every flag."""

import re
import shutil

import pytest
from PIL import Image

from densenet_cli.cli.registry import COMMANDS
from densenet_cli.model.presets import build_network_shape
from tests.cli.test_app import PLOT_COMMANDS
from tests.support import (
    ROOT,
    STORED_DIRECTORY,
    create_colored_images,
    create_pixels,
    run_shell,
    save_class_directories,
    save_model,
    save_npz_dataset,
)

DOCS_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "samples/README.md", *DOCS_PAGES]
# These commands install packages, run for a long time or need a GPU. tests/peers runs those that
# need a C compiler.
SKIPPED_COMMANDS = re.compile(
    r"pip install|install-peers|-m benchmarks|train cifar|my_block|out.bin|--device cuda"
)
SHARED_SECTION = "what-all-commands-share"
#: Pages that describe these commands, or their input, from start to end.
PAGE_COMMANDS = {
    "training.md": ["train"],
    "datasets.md": ["train", "eval", "plot confusion", "plot roc"],
}


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_examples(page, model=None):
    """Run the page's code blocks. `model` replaces every model on the Hugging Face Hub."""
    shutil.copytree(ROOT / "samples", "samples")
    shutil.copy(STORED_DIRECTORY / "pytorch-legacy.pth", "checkpoint.pth")
    Image.fromarray(create_pixels(50, 60, 3)).save("photo.jpg")
    save_class_directories("pets", *create_colored_images(6), ["cat", "dog", "fish"])
    save_npz_dataset()
    for command in "".join(extract_code_blocks(page, "sh")).splitlines():
        if not SKIPPED_COMMANDS.search(command):
            result = run_shell(re.sub(r"hf:\S+", model, command) if model else command)
            assert result.returncode == 0, (command, result.stderr)
    for block in extract_code_blocks(page, "console"):
        command, _, expected_output = block.partition("\n")
        assert run_shell(command.removeprefix("$ ")).stdout.decode() == expected_output
    for block in extract_code_blocks(page, "python"):
        exec(block, {})


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.stem
)
def test_examples_run(densenet, page):
    save_model("stand-in", build_network_shape([1] * 4, 2))
    run_examples(page, "stand-in")


def find_flags(text):
    return set(re.findall(r"--[a-z][\w-]*", text))


def read_sections(page):
    """Return the text of each section, starting with its heading, by anchor."""
    sections = re.split(r"^#+ ", page.read_text(), flags=re.MULTILINE)[1:]
    return {
        re.sub(r"[^\w -]", "", section.partition("\n")[0].lower()).replace(" ", "-"): section
        for section in sections
    }


def find_links(page, text):
    """Return the path and the anchor, which may be empty, of each relative link in `text`."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)
    return [(page.parent / (target or page.name), anchor) for target, anchor in links]


def find_documented_flags(command_name):
    """Return the flags in the command's sections, and in the sections that those link to.

    A section is the command's if it has the command as its heading, or in an example.
    """
    own_anchors = {SHARED_SECTION, command_name.split()[0], command_name.replace(" ", "-")}
    flags = set()
    for page in DOCS_PAGES:
        is_command_page = command_name in PAGE_COMMANDS.get(page.name, [])
        for anchor, section in read_sections(page).items():
            if is_command_page or anchor in own_anchors or f"densenet {command_name} " in section:
                flags |= find_flags(section)
                for path, linked_anchor in find_links(page, section):
                    if linked_anchor and path.exists():
                        flags |= find_flags(read_sections(path).get(linked_anchor, ""))
    return flags


@pytest.mark.parametrize("command_name", [*COMMANDS, *PLOT_COMMANDS])
def test_every_flag_is_documented_with_its_command(densenet, command_name):
    assert any(f"densenet {command_name}" in page.read_text() for page in PAGES)
    options = densenet.ok(f"{command_name} --help").partition("Options:\n")[2]
    flags = find_flags("\n".join(re.findall(r"^  (-\S.*?)(?:  |$)", options, re.MULTILINE)))
    assert "--help" in flags
    undocumented_flags = flags - find_documented_flags(command_name)
    assert not undocumented_flags, " ".join(sorted(undocumented_flags))


def test_flag_of_another_command_does_not_count_as_documented():
    assert "--rtol" in find_documented_flags("compare") - find_documented_flags("shapes")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for path, anchor in find_links(page, page.read_text()):
        assert path.exists(), path
        assert not anchor or anchor in read_sections(path), f"{path}#{anchor}"
