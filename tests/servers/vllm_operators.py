"""Plain torch in place of the CPU operators that vLLM's wheel lacks. `install.py` has `vllm._cpu_ops` import it.

vLLM's routes, scheduler, prefix cache and model stay its own. Its attention, expert and sampling kernels do not run.
"""

import torch

torch.ops._C.init_cpu_memory_env = lambda nodes: None


def _requests(states, starts):
    """Each request's row in the batch, its row in the runner's state, and its tokens in the batch."""
    return [(row, state, slice(int(starts[row]), int(starts[row + 1]))) for row, state in enumerate(states.tolist())]


def _count(tokens):
    return tokens.stop - tokens.start


def prepare_prefill_inputs_cpu(ids, following, states, starts, known, prompt_lengths, computed):
    for _, state, tokens in _requests(states, starts):
        first, last = int(computed[state]), int(computed[state]) + _count(tokens)
        if first < prompt_lengths[state]:
            ids[tokens] = known[state, first:last]
        if last < prompt_lengths[state]:
            following[..., state] = known[state, last]


def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths[len(states) :] = 0
    for row, state, tokens in _requests(states, starts):
        lengths[row] = computed[state] + _count(tokens)
        positions[tokens] = computed[state] + torch.arange(_count(tokens))


def combine_sampled_and_draft_tokens_cpu(ids, states, sampled, starts, lengths, prompt_lengths, *_):
    for row, state, tokens in _requests(states, starts):
        if lengths[row] > prompt_lengths[state]:
            ids[tokens.stop - 1] = sampled[state].item()
    return starts[1 : len(states) + 1].long() - 1


def post_update_cpu(states, computed, last, counts, sampled, how_many, rejected, starts, known, totals):
    """An earlier stage of a pipeline has counted its tokens already, and gives a request that has ended as -1."""
    for row, state, tokens in _requests(states, torch.zeros(len(states) + 1) if starts is None else starts):
        if state < 0:
            continue
        for token in sampled[row, : how_many[row]].tolist():
            last[state] = known[state, totals[state]] = token
            totals[state] += 1
            if counts is not None:
                counts[state, token] += 1
        computed[state] += _count(tokens) - rejected[row]


def get_prompt_logprobs_token_ids_cpu(count, starts, states, computed, known):
    ids = torch.zeros(count, dtype=torch.int64)
    for _, state, tokens in _requests(states, starts):
        ids[tokens] = known[state, computed[state] + 1 :][: _count(tokens)]
    return ids


def gather_block_table_cpu(tables, gathered, states, _, rows):
    gathered[:rows] = 0
    gathered[: len(states)] = tables[states.long()]


def compute_slot_mapping_cpu(tables, slots, states, starts, positions, size, _, padding):
    slots[:] = padding
    for _, state, tokens in _requests(states, starts):
        slots[tokens] = tables[state, positions[tokens] // size].long() * size + positions[tokens] % size


def gumbel_sample_cpu(logits, states, temperatures, _, __, divides, *___):
    heat = temperatures[states.long()][:, None]
    noisy = logits / (heat if divides else 1) - torch.empty_like(logits).exponential_().log()
    return torch.where(heat > 0, noisy, logits).argmax(-1)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    used, size = slots >= 0, key_cache.shape[2]
    for new, cache in ((keys, key_cache), (values, value_cache)):
        cache[slots[used] // size, :, slots[used] % size] = new[: len(slots)][used]


def cpu_attention_with_kv_cache(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **options):
    assert options["sliding_window"] == -1 and not options["softcap"] and options["s_aux"] is None
    for row, _, tokens in _requests(torch.arange(len(seq_lens)), query_start_loc):
        length = int(seq_lens[row])
        blocks = options["block_table"][row, : -(-length // key_cache.shape[2])].long()
        keys, values = (x[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float() for x in (key_cache, value_cache))
        visible = torch.ones(_count(tokens), length, dtype=torch.bool).tril(length - _count(tokens))
        output[tokens] = torch.nn.functional.scaled_dot_product_attention(
            query[tokens].transpose(0, 1).float(), keys, values, visible, scale=options["scale"], enable_gqa=True
        ).transpose(0, 1)


def cpu_prepack_moe_weight(weight, _):
    return weight


def cpu_fused_moe(output, states, gate_and_up, down, gate_and_up_bias, down_bias, weights, experts, activation, *_):
    assert activation == "silu" and gate_and_up_bias is None and down_bias is None
    output.zero_()
    for expert in range(len(down)):
        tokens, slots = torch.where(experts == expert)
        gate, up = (states[tokens] @ gate_and_up[expert].T).chunk(2, dim=1)
        output[tokens] += weights[tokens, slots, None] * ((torch.nn.functional.silu(gate) * up) @ down[expert].T)
