import manual
import pytest


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")  # the script sets it, and this restores it
    return tmp_path / "page.md"


def test_stale_output_fails_the_check_until_it_is_refreshed(page):
    stale = "Text.\n\n```console\n$ onnx-rewrite check model.onnx \\\n    --jetpack 6.2  # exits 1\nold\n```\n"
    page.write_text(stale)
    assert manual.main(["--check", str(page)]) == 1 and page.read_text() == stale
    assert manual.main([str(page)]) == 0
    assert "# exits 1\nmodel.onnx for Orin's DLA" in page.read_text() and "\nold\n" not in page.read_text()
    assert manual.main(["--check", str(page)]) == 0


@pytest.mark.parametrize(
    "block", ["sh\nonnx-rewrite --no-such-option", "sh\ntrue\nfalse", "sh\ntrue  # exits 1", "python\nassert False"]
)
def test_an_unexpected_exit_fails(page, block, capsys):
    page.write_text(f"```{block}\n```\n")
    assert manual.main([str(page)]) == 1 and "exits" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text", ["```bash\ntrue\n```", "```\ntrue\n```", "```console\ntrue\n```", "- Step:\n\n  ```sh\n  true\n  ```"]
)
def test_a_block_that_would_not_be_run_fails(page, text):
    page.write_text(f"{text}\n")
    assert manual.main([str(page)]) == 1 and page.read_text() == f"{text}\n"


def test_comments_and_a_hidden_first_command(page):
    text = "<!-- first: echo made > a -->\n```sh\n# A comment.\ntest -s a\n```\n"
    page.write_text(text)
    assert manual.refreshed(page) == text


def test_markers_write_files_and_skip_blocks(page):
    text = "<!-- not run: no board -->\n```sh\nfalse\n```\n<!-- file: a.toml -->\n```toml\nx = 1\n```\n"
    page.write_text(f"{text}```console\n$ cat a.toml\n```\n")
    assert manual.refreshed(page) == f"{text}```console\n$ cat a.toml\nx = 1\n```\n"


def test_downloads_are_used_only_when_a_folder_is_given(page, tmp_path):
    text = "<!-- downloads: a -->\n```sh\necho new >> a\n```\n<!-- needs: a -->\n```console\n$ cat a\nold\n```\n"
    page.write_text(text)
    assert manual.refreshed(page) == text
    for _ in range(2):  # the second run must not download again
        assert manual.refreshed(page, tmp_path) == text.replace("old", "new")


def test_only_rounding_errors_may_differ():
    assert not manual.differences("error 1.3e-05 in 2 layers", "error 9.1e-06 in 2 layers")
    assert manual.differences("error 1.3e-05 in 2 layers", "error 1.3e-05 in 3 layers")
    assert manual.differences("error 1.3e-05", "error 1.3e-02")
