import re

import pytest

from harness.case import prompts
from harness.case.case import find_case, find_cases, load_case
from harness.support.errors import HarnessError

CLEAN = """\
[reference]
model = "google/flan-t5-small"

[inputs]
prompts = ["Grüße, 世界"]

[variants.ct2]
backend = "ctranslate2"
dtypes = ["float16"]
"""
PROMPTS = ["Grüße, 世界", 'Say "hi"']


def load(tmp_path, content):
    path = tmp_path / "my cases" / "a case.toml"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_case(path)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace('["float16"]', '"fp16"'),
        CLEAN.replace('"float16"', '"Half", "torch.float16"'),
        CLEAN.replace('["Grüße, 世界"]', '"Grüße, 世界"'),
    ],
)
def test_a_case_as_people_save_it(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("dtypes", "dtype"), "variants.ct2: unknown key 'dtype'. Did you mean 'dtypes'?"),
        (CLEAN.replace("[inputs]", "[input]"), "unknown key 'input'. Did you mean 'inputs'?"),
        (CLEAN.replace("float16", "flaot16"), "'flaot16' is not a dtype. Did you mean 'float16'?"),
        (CLEAN.replace('backend = "ctranslate2"', ""), "variants.ct2.backend: it is missing."),
        (CLEAN.replace('model = "google/flan-t5-small"', ""), "give a `model`, an `architecture`, or both"),
        (CLEAN.replace("google/flan-t5-small", "./gone"), "there is no folder"),
        (CLEAN.replace("[inputs]", "[inputs"), "(at line 4"),
        (CLEAN.replace("[inputs]", "[inputs]\nfile = 'x.txt'"), "give `prompts` or `file`, not both"),
        (CLEAN.replace("[inputs]", "[inputs]\nmax_new_tokens = 0"), "inputs.max_new_tokens"),
        (CLEAN.replace("Grüße, 世界", " "), "inputs.prompts: it is blank"),
        (CLEAN + "limits = {host_memory = 30}", "that is 30 bytes. Give a unit"),
        (CLEAN + "tp_plan = {}", "`tp_plan` needs `tensor_parallel = true`"),
        (CLEAN + "path = 'x'\nconvert = {quantization = 'int8'}", "only without `path`"),
        (CLEAN + "xfail = {verdict = 'pass', reason = 'x'}", "variants.ct2.xfail.verdict"),
        (CLEAN + "load = {x = " + "[" * 5000 + "]" * 5000 + "}", "nested more than 32 levels deep"),
        (CLEAN + "load" + ".x" * 500_000 + " = 1", "nested more than 32 levels deep"),
        (CLEAN + "load" + ".x" * 40 + " = 1", "nested more than 32 levels deep"),
        (CLEAN.replace("ctranslate2", "transformers") + "load = {dtype = 'float16'}", "sets 'dtype' itself"),
        (CLEAN + "xfail = {verdict = 'drift', reason = 'x', probes = 'singel'}", "Did you mean 'single'?"),
        (CLEAN.encode("cp1252", "replace"), "line 5: the file is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: the file is not UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_wrong_case_names_its_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(HarnessError, match=f"a case.toml.*{re.escape(message)}"):
        load(tmp_path, content)


@pytest.mark.parametrize("save", [str, lambda x: "\ufeff" + x, lambda x: x.replace("\n", "\r\n\r\n"), str.rstrip])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", 'Grüße, 世界\nSay "hi"\n'),
        ("p.jsonl", '"Grüße, 世界"\n{"id": 2, "prompt": "Say \\"hi\\""}\n'),
        ("p.csv", 'id, prompt\n1, "Grüße, 世界"\n2, Say "hi"\n'),
        ("p.jsonl", '{"Prompt": "Grüße, 世界"}\n{" PROMPT ": "Say \\"hi\\""}\n'),
        ("p.csv", 'id;prompt\n1;Grüße, 世界\n2;"Say ""hi"""\n'),
        ("p.csv", '"id";"prompt";"a, b"\n"1";"Grüße, 世界";""\n"2";"Say ""hi""";""\n'),
        ("p.csv", 'prompt\tid\nGrüße, 世界\t1\n"Say ""hi"""\t2\n'),
        ("p.csv", 'id|prompt|note\n1|Grüße, 世界|\n2|"Say ""hi"""|\n'),
        ("p.csv", 'sep=,\nid,prompt\n1,"Grüße, 世界"\n2,"Say ""hi"""\n'),
        ("p.csv", 'sep=;\nprompt\nGrüße, 世界\n"Say ""hi"""\n'),
        ("p.csv", 'Our prompts, May;\n;\nid;prompt\n1;Grüße, 世界\nid;prompt\n2;"Say ""hi"""\n;\n'),
        ("p.tsv", 'prompt\nGrüße, 世界\n"Say ""hi"""\n'),
        ("p.CSV", 'id,Prompt\n1,"Grüße, 世界"\n,\n2,"Say ""hi"""\n'),
    ],
)
def test_prompts_as_people_save_them(tmp_path, name, content, save):
    (tmp_path / name).write_bytes(save(content).encode())
    assert [row.prompt for row in prompts.read_rows(tmp_path / name)] == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "prompt\nfine\nHello, world\n", "line 3: 2 cells under 1 headings"),
        ("p.csv", "id;text\n1;x\n", "no row of headings names a column `prompt`"),
        ("p.csv", "prompt,Prompt\na,b\n", "line 1: the headings must name one column `prompt`"),
        ("p.csv", "Prompt,\nid,prompt\n1,x\n", "line 2: this may be the row of headings"),
        ("p.csv", "PK\x03\x04", "a zip archive"),
        ("p.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "a Git LFS pointer"),
        ("p.jsonl", '{"prompt": "a", "Prompt": "b"}', "two keys are spelled `prompt`"),
        ("p.jsonl", "[" * 100_000, "line 1 is nested more than 32 levels deep"),
        ("p.jsonl", '{"prompt": "a", "x": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32 levels deep"),
        ("p.jsonl", '"fine"\n{"text": "x"}\n', "line 2: write a string"),
        ("p.jsonl", "plain\n", "line 1: not JSON"),
        ("p.txt", "\n\n", "has no prompts"),
        ("p.txt", "a\0b\0", "line 1: a NUL character"),
        ("p.xlsx", "x", "prompts come as .txt, .jsonl, .csv"),
    ],
    ids=lambda value: value[:30],
)
def test_ambiguous_prompts_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(HarnessError, match=re.escape(message)):
        prompts.read_rows(tmp_path / name)


def test_limits_on_size(tmp_path):
    case = CLEAN.replace('prompts = ["Grüße, 世界"]', 'file = "../p.txt"')
    for content, message in (
        ("x\n" * 10_001, "10,001 prompts"),
        ("x" * 1_000_001, "characters"),
        ("x" * (17 << 20), "bytes"),
    ):
        (tmp_path / "p.txt").write_text(content)
        with pytest.raises(HarnessError, match=message):
            load(tmp_path, case)


def test_a_name_is_looked_up_in_cases_and_then_among_the_shipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_case("tiny-llama").packaged
    with pytest.raises(HarnessError, match="Did you mean 'tiny-llama'"):
        find_case("tiny-lama")
    with pytest.raises(HarnessError, match="no cases in ./cases"):
        find_cases([])
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases/tiny-llama.toml").write_text(CLEAN)
    assert not find_case("tiny-llama").packaged
    assert [case.name for case in find_cases(["cases/"])] == ["tiny-llama"]


def test_load_beside_a_url_is_checked_by_the_engine_of_its_file(tmp_path, ggufs):
    served = CLEAN.partition("backend")[0] + f"url = 'http://127.0.0.1:1'\npath = '{ggufs['Q4_0']}'\n"
    assert load(tmp_path, served + "load = {flash_attention = false}").variants["ct2"].backend == "llama.cpp"
    with pytest.raises(HarnessError, match=r"flash_atention.*Did you mean 'flash_attention'"):
        load(tmp_path, served + "load = {flash_atention = false}")
