import pytest


@pytest.mark.slow
def test_an_embedding_that_keeps_a_vector_beside_its_table(run):
    """T5Gemma 2 has one for the end of an image, and int8 rounds only matrices."""
    variants = {"x": {"backend": "ctranslate2", "dtypes": ["float32", "int8"]}}
    report = run({"model_type": "t5gemma2"}, variants, inputs={"max_new_tokens": 8}, miniature=True)
    assert [cell.verdict for cell in report.cells] == ["pass", "pass"], [cell.reason for cell in report.cells]
