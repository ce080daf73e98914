"""Times a pack's plans, in turns with torch.compile's CUDA graphs. A time includes the wait for the GPU."""

import copy
import itertools
import statistics
import time

import torch
from gpu_kinds import Decoding, Training

ROUNDS = 5
ROUND_SECONDS = 0.1
WARM_UP_CALLS = 4


def milliseconds(*contenders):
    """For each, the median time of a call. They take turns, so that all meet the same clocks."""
    times = [[] for _ in contenders]
    for _, (call, own) in itertools.product(range(ROUNDS), zip(contenders, times, strict=True)):
        deadline = time.perf_counter() + ROUND_SECONDS
        while (began := time.perf_counter()) < deadline:
            call()
            torch.cuda.synchronize()
            own.append(time.perf_counter() - began)
    return [1e3 * statistics.median(own) for own in times]


def bandwidth():
    """In bytes a millisecond, of a large copy's reads and writes."""
    source, target = torch.empty(2, 1 << 30, dtype=torch.uint8, device="cuda")
    return 2 * source.nbytes / milliseconds(lambda: target.copy_(source))[0]


def warmed(call):
    for _ in range(WARM_UP_CALLS):
        call()
    torch.cuda.synchronize()
    return call


def time_model(case, plan, built, has_peer, reporter):
    """First alone, so that there is a figure even if the peer takes too long to compile."""
    model, draw = built
    with case.load(plan, model) as run:
        inputs = draw(0)
        ours = warmed(_decoder(run, inputs[0][0].tolist()) if isinstance(case, Decoding) else lambda: run(*inputs))
        with reporter.alone():
            (alone,) = milliseconds(ours)
            weights = sum(x.nbytes for x in model.parameters())
            share = f", {weights / alone / bandwidth():.0%} of a copy's bandwidth" if isinstance(case, Decoding) else ""
        reporter.say(f"{alone:.3f} ms{share}")
        if isinstance(case, Decoding):
            _time_long_text(run, inputs[0][0].tolist(), weights, reporter)
        if has_peer:
            peer = warmed(_peer(case, copy.deepcopy(model), inputs))
            with reporter.alone():
                own, theirs = milliseconds(ours, peer)
            reporter.say(f"{own:.3f} ms, and torch.compile {theirs:.3f} ms: {theirs / own:.2f}x as fast")


def time_streaming(case, plan, reporter):
    model, draw = case.build()
    with case.load(plan, model) as run, reporter.alone():
        inputs = [torch.randn_like(x, device="cuda") for x in draw(0)]
        rate = (len(inputs) + 1) * inputs[0].nbytes / milliseconds(warmed(lambda: run(*inputs)))[0]
        reporter.say(f"{rate / 1e6:.0f} GB/s, {rate / bandwidth():.0%} of a copy's")


def _time_long_text(generator, prompt, weights, reporter):
    """Only the weights count as bytes read, though the cache is read too."""
    length = generator.cache_length // 2
    call = warmed(_decoder(generator, list(itertools.islice(itertools.cycle(prompt), length))))
    with reporter.alone():
        (taken,) = milliseconds(call)
        reporter.say(f"{taken:.3f} ms after {length} tokens, {weights / taken / bandwidth():.0%} of a copy's bandwidth")


def _decoder(generator, prompt):
    """Each call gives the next token. The text starts again after as many tokens as the prompt has."""
    texts = (generator.tokens(prompt, len(prompt), stop=False) for _ in itertools.count())
    return itertools.chain.from_iterable(texts).__next__


def _peer(case, model, inputs):
    if isinstance(case, Decoding):
        return _peer_decoder(model, inputs[0])
    if any(x.ndim == 4 for x in model.parameters()):  # cuDNN's quicker layout
        model.to(memory_format=torch.channels_last)
        inputs = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    if not isinstance(case, Training):
        return torch.no_grad()(lambda: compiled(*inputs))
    optimizer = case.optimizer(model.parameters(), fused=True)

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast("cuda", torch.bfloat16, enabled=("precision", "bf16") in case.options):
            loss = compiled(*inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _peer_decoder(model, prompt):
    """Its static cache is no longer than the text, because it reads all of it."""
    import transformers

    length = prompt.shape[1]
    cache = transformers.StaticCache(model.config, max_cache_len=2 * length)

    def pick(tokens, positions):
        return model(tokens, position_ids=positions, past_key_values=cache).logits[:, -1:].argmax(-1)

    @torch.no_grad()
    def tokens(compiled):
        positions = torch.arange(2 * length, device="cuda")[None]
        while True:
            cache.reset()
            token = pick(prompt, positions[:, :length])
            for position in positions[:, length:].T.clone():
                token = compiled(token.clone(), position[None].clone())
                yield token.item()

    return tokens(torch.compile(pick, mode="reduce-overhead", dynamic=False)).__next__
