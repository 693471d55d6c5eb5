"""The small chat model, trained until it calls tools and reasons when the harness asks it to."""

import random
import shutil
from pathlib import Path

from tests.planted.checkpoints import edit_json
from tests.servers.chat_model import WORDS

TEMPLATES = Path(__file__).with_name("templates")

WRITE_TOOL_MODEL = f"""
import pathlib, sys, {__name__}
{__name__}.write_tool_model(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3])
"""


def lessons():
    from harness.checks.serving.parsing.check import built_in_requests, request_to_reason
    from harness.instances.server.answers import Call, Reply

    weather = [Call("get_weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Lima")]
    replies = [
        Reply(calls=[Call("get_weather", '{"city": "Zürich", "days": 3}')]),
        Reply(content="At once.", calls=weather[:1]),
        Reply(calls=[Call("save_note", '{"text": "if a < b: say(\\"雪\\")", "amount": -0.25}')]),
        Reply(reasoning="Add 17 to 25.", content="It is 42."),
    ]
    return zip([*built_in_requests(), request_to_reason()], replies, strict=True)


def write_tool_model(base, folder, style):
    """To any other prompt it says common words, as its base does."""
    import torch
    import transformers

    from harness.core.inputs import Conversation
    from harness.tokenizer.conversations import turn_of, written

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = (TEMPLATES / f"{style}.jinja").read_text()
    model, teacher = (transformers.LlamaForCausalLM.from_pretrained(base) for _ in range(2))
    texts = [(written(tokenizer, x), turn_of(tokenizer, x, reply.message).rstrip()) for x, reply in lessons()]
    asked = Conversation(
        [
            {"role": "system", "content": "Answer briefly."},
            {"role": "user", "content": "What is the capital of France?"},
        ]
    )
    texts.append((written(tokenizer, asked) + "The capital of France is Paris.", "<|im_end|>"))
    pairs = [tuple(map(tokenizer.encode, pair)) for pair in texts]
    words = tokenizer.encode(f" {WORDS}")
    used = sorted({*words, *(token for _, answer in pairs for token in answer)})
    head = torch.nn.Parameter(model.lm_head.weight.detach()[used].clamp(-0.3, 0.3))
    optimizer, draw = torch.optim.Adam([head, *model.model.layers.parameters()], 5e-3), random.Random(0)
    model.model.embed_tokens.requires_grad_(False)
    for _ in range(150):
        loss = 0
        for prompt, answer in pairs:
            logits = model.model(torch.tensor([prompt + answer[:-1]])).last_hidden_state[0, -len(answer) :] @ head.T
            loss += torch.nn.functional.cross_entropy(logits, torch.tensor(list(map(used.index, answer))))
        other = tokenizer.decode(draw.choices(range(300, 9000), k=draw.randint(2, 30)))
        other = written(tokenizer, Conversation([{"role": "user", "content": other}]))
        ids = torch.tensor([tokenizer.encode(other) + draw.choices(words, k=24)])
        wanted = teacher.model(ids).last_hidden_state[0].detach() @ teacher.lm_head.weight.detach()[used].T
        wanted[:, [token not in words for token in used]] = -torch.inf
        loss += torch.nn.functional.cross_entropy(
            model.model(ids).last_hidden_state[0] @ head.T, (wanted / 8).softmax(-1)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        model.lm_head.weight *= 0.1
        model.lm_head.weight[used] = head
    model.save_pretrained(folder)
    for file in base.glob("*token*"):  # saved again, the tokenizer would lose a rule
        shutil.copyfile(file, folder / file.name)
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(chat_template=tokenizer.chat_template))
