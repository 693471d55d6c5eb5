import pytest

from harness.case.case import build_case
from harness.case.hub_names import HubName, hub_name
from harness.case.options import CheckOptions


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/b:UD-Q4_K_XL", HubName("a/b", tag="UD-Q4_K_XL")),
        ("hf.co/a/b:Q4_K_M", HubName("a/b", tag="Q4_K_M")),
        ("huggingface.co/a/b:latest", HubName("a/b", tag="latest")),
        ("a/b@v1.0", HubName("a/b", "v1.0")),
        ("a/b@v1:Q8_0", HubName("a/b", "v1", tag="Q8_0")),
        ("a/b:Q8_0@v1", HubName("a/b", "v1", tag="Q8_0")),
        ("a/b/c/m.gguf@refs/pr/3", HubName("a/b", "refs/pr/3", "c/m.gguf")),
        ("hf://a/b@refs/pr/3/m.gguf", HubName("a/b", "refs/pr/3", "m.gguf")),
        ("https://huggingface.co/a/b/blob/v1/m%20x.gguf", HubName("a/b", "v1", "m x.gguf")),
        ("https://hf.co/a/b/resolve/refs%2Fpr%2F3/m.gguf?download=true", HubName("a/b", "refs/pr/3", "m.gguf")),
        ("https://huggingface.co/a/b/tree/release%2Fv1", HubName("a/b", "release/v1")),
        ("https://huggingface.co/a/b?show_file_info=m.gguf#usage", HubName("a/b", file="m.gguf")),
        ("https://huggingface.co/a/b/commit/0123abc", HubName("a/b", "0123abc")),
        ("https://huggingface.co/a/b/tree/main/onnx/", HubName("a/b", "main", "onnx")),
    ],
)
def test_each_form_of_a_name(text, expected):
    asked = CheckOptions(reference="c/d").of(text)
    assert (hub_name(text), asked.url, hub_name(str(asked.converted))) == (expected, None, expected)


def test_a_server_and_a_plain_file_are_not_on_the_hub():
    assert [hub_name(x) for x in ("http://localhost:8080/v1", "model.gguf", "./a/b")] == [None] * 3


def test_a_reference_by_its_page(tmp_path):
    values = {
        "reference": {"model": "https://huggingface.co/a/b/tree/v1"},
        "variants": {"x": {"backend": "transformers"}},
    }
    reference = build_case(values, name="x", folder=tmp_path, source="x", command=("run",)).reference
    assert (reference.model, reference.revision) == ("a/b", "v1")
