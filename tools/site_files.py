"""A hook for MkDocs that lays the site out as the repository is, so that the same links work in both."""

from pathlib import Path

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PATTERNS = ("README.md", "CHANGELOG.md", "docs/**/*.*", "examples/**/*.dsl", "examples/**/*.py", "examples/**/*.c")


def on_files(files, config):
    of_the_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = (path.relative_to(ROOT).as_posix() for pattern in PATTERNS for path in ROOT.glob(pattern))
    return Files(
        [*of_the_theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)]
    )
