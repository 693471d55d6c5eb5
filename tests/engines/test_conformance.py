"""`harness conform`, on every engine and task."""

import pytest

from harness import registry
from harness.cli.conform import conformance
from harness.engine import EngineOptions
from tests.helpers import make_case
from tests.models import BERT, LLAMA, T5, WHISPER


@pytest.fixture
def broken_rules(pool, settings):
    def of(model, variants):
        case = make_case("x", {"reference": {"architecture": model}, "variants": variants})
        results = pool.wait(conformance(case, pool, settings))
        assert all(len(result.rules) >= 4 for result in results)
        return {x.cell.variant: [rule for rule, problem in x.rules.items() if problem] for x in results}

    return of


@pytest.mark.parametrize("model", [LLAMA, T5, BERT, WHISPER], ids=lambda model: model["model_type"])
@pytest.mark.slow
def test_every_engine_keeps_to_the_protocol(broken_rules, model):
    task = {"llama": "decoder", "t5": "encoder-decoder", "bert": "encoder", "whisper": "speech"}[model["model_type"]]
    engines = [
        name
        for name, engine in registry.engines().items()
        if task in engine.tasks and not engine.launcher and not engine.installation.lacks(EngineOptions())
    ]
    assert broken_rules(model, {name: {"backend": name} for name in engines}) == {name: [] for name in engines}


def test_each_rule_can_be_broken(broken_rules, folders):
    rules = {
        "SortsItsAnswers": "One answer a request",
        "AnswersOneTooMany": "One answer a request",
        "EditsItsPrompts": "Requests are left",
        "ReusesItsBuffer": "An answer outlasts",
        "RunsOneOver": "Output stops at the limit",
        "IgnoresGivenEndToken": "Output stops at a given EOS token",
        "RaisesInOneProbe": "Beam search",
    }
    served = {"path": str(folders(LLAMA)[1]), "load": {"engine": "ctranslate2"}}
    found = broken_rules(LLAMA, {name: served | {"backend": f"tests.planted.engines:{name}"} for name in rules})
    assert [name for name, rule in rules.items() if not any(x.startswith(rule) for x in found[name])] == []
