"""Served chat templates: one that writes the date or takes tools, and one that differs where few requests look."""

import json
import time

import pytest

from harness.report.model import load_report
from tests.helpers import made_once, probes
from tests.planted.checkpoints import with_a_template
from tests.servers import running
from tests.servers.proxy import only_openai, proxy

pytestmark = pytest.mark.needs("llama-server")

DATE = "Today is {{ strftime_now('%A, %B %d, %Y') }}.\n"
ONLY_OPENAI = only_openai("/v1/completions", "/v1/chat/completions")
TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"


@pytest.fixture
def served(call, chat_model, ggufs, tmp_path):
    """Checks a server with the changed template against a model with the date and tools. Gives the status and cell."""
    model = made_once("dated", lambda folder: with_a_template(chat_model, folder, lambda x: DATE + TOOLS + x))
    template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]

    def check(change=("", ""), handle=ONLY_OPENAI):
        (file := tmp_path / "served.jinja").write_text(template.replace(*change))
        with running.llama_server(ggufs["F32"], "--chat-template-file", file) as url, proxy(url, handle) as seen:
            status = call("check", model, seen, "--skip", "tool-calls", *running.QUICKLY).returncode
        return status, load_report(tmp_path / "reports/latest").cells[0]

    return check


def without_its_file(exchange):
    status, text = exchange.forward()
    return status, text.replace('"model_path"', '"hidden"')


@pytest.mark.parametrize("shows", [True, False], ids=["its prompts", "only counts"])
def test_the_date_is_the_servers_and_one_token_more_is_a_fault(served, shows):
    """The golden has its conversations as they are written on a day in 2025."""
    options = {"handle": without_its_file} if shows else {}
    (status, sound), (wrong, cell) = served(**options), served(("Today is", "Today it is"), **options)
    assert (status, probes(sound)["template"], probes(sound)["tools"]) == (0, "pass", "pass"), sound.reason
    assert (wrong, "tokens for the reference's" in cell.reason) == (1, True)


@pytest.mark.thorough
def test_a_server_whose_clock_is_elsewhere(served):
    then = time.time() + 200 * 86400

    def handle(exchange):
        if exchange.path != "/v1/chat/completions":
            return only_openai("/v1/completions")(exchange)
        return exchange.edited(lambda reply: reply.update(created=int(then)))

    status, cell = served((DATE, time.strftime("Today is %A, %B %d, %Y.\n", time.gmtime(then))), handle)
    assert status == 0, cell.reason


def test_tools_that_never_reach_the_model(served):
    status, cell = served((TOOLS, ""))
    assert (status, "does not give them to the model" in cell.reason) == (1, True)
    status, cell = served(("tool | tojson", "tool.function.name"))
    assert (status, "without their descriptions" in cell.reason) == (1, True)


@pytest.mark.thorough
def test_a_template_that_differs_only_on_rare_conversations(served):
    status, cell = served(("message['content']", "message['content'] | trim"), without_its_file)
    assert (status, "the served chat template renders a conversation differently" in cell.reason) == (1, True)
    assert served(("{% endfor %}", "{# the same #}{% endfor %}"), without_its_file)[0] == 0


def test_a_checkpoint_on_another_day_than_its_goldens(run, chat_model, tmp_path):
    model = with_a_template(chat_model, tmp_path / "model", lambda x: "{{ strftime_now('%H:%M:%S.%f') }}" + x)
    variant = {"backend": "transformers", "path": str(with_a_template(model, tmp_path / "copy", str))}
    inputs = {"prompts": [[{"role": "user", "content": "Hello"}]], "max_new_tokens": 4}
    assert run({"model": str(model)}, {"x": variant}, inputs=inputs).exit_status == 0


@pytest.mark.thorough
def test_a_fixed_date_may_be_kept_or_replaced_by_todays(check, chat_model, ggufs, tmp_path):
    """llama-server gives Llama 3.1's template a `date_string`, and other servers do not."""
    model = with_a_template(chat_model, tmp_path / "model", lambda x: "{{ date_string or '26 Jul 2024' }}\n" + x)
    template, statuses = json.loads((model / "tokenizer_config.json").read_text())["chat_template"], []
    for start in ("date_string or", "", "'Monday' or"):
        (file := tmp_path / "served.jinja").write_text(template.replace("date_string or", start))
        with (
            running.llama_server(ggufs["F32"], "--chat-template-file", file) as url,
            proxy(url, without_its_template) as seen,
        ):
            statuses.append(check(seen, model=model).returncode)
    assert statuses == [0, 0, 1]


def without_its_template(exchange):
    status, text = without_its_file(exchange)
    return status, text.replace('"chat_template"', '"unshown"')
