"""Text generation, with small models of random weights against transformers."""

import collections
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import placedc as pc
from placedc.cli.main import main
from placedc.text.description import Description
from placedc.text.tokenizer import Tokenizer
from test_mpi import MPIEXEC, PROGRAMS, launch

CACHE = 48
PROMPT = "Grüße, 世界! Go on"
TEMPLATE = (
    "{% for m in messages %}\n{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ m.role[0] }}:{% generation %}{{ m.content | tojson }}{% endgeneration %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SIZES = {"vocab_size": 257, "num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 6}
SIZES |= {"max_position_embeddings": 64, "initializer_range": 0.3, "bos_token_id": 256, "eos_token_id": 256}
GROUPED = {"intermediate_size": 80, "num_key_value_heads": 3, "tie_word_embeddings": True}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, **GROUPED),
    "mistral": lambda: transformers.MistralConfig(**SIZES, **GROUPED, sliding_window=7),
    "gpt2": lambda: transformers.GPT2Config(**SIZES),
    "opt": lambda: transformers.OPTConfig(**SIZES, ffn_dim=80, init_std=0.3),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, **GROUPED, num_local_experts=4),
    "gpt_neo": lambda: transformers.GPTNeoConfig(**SIZES, attention_types=[[["global", "local"], 1]], window_size=7),
}
GPT2_SPLITS = {"*.c_attn.weight": "S(1)", "*.c_fc.weight": "S(1)", "*.c_proj.weight": "S(0)"}


def make_model(kind):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval()


@pytest.fixture(scope="module")
def tokenizer():
    """A token for each byte, so that most characters outside ASCII take several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({text: n for n, text in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def path(tokenizer, tmp_path_factory):
    """A plan for two ranks, made by the command from a folder."""
    folder = tmp_path_factory.mktemp("llama")
    make_model("llama").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    options = ["--cache-length", str(CACHE), "--placement", "cpu:0,1"]
    assert main(["compile", f"hf:{folder}", "-o", str(folder / "model.plan"), *options]) == 0
    return folder / "model.plan"


@pytest.fixture
def generator(path):
    with pc.load_generator(path) as generator:
        yield generator


def greedy(model, tokens, count, **options):
    generated = model.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=count, **options)
    return generated[0, len(tokens) :].tolist()


@pytest.mark.parametrize(
    ("kind", "ranks", "stages"),
    [("llama", "0,1,2", None), ("llama", None, ["0,1", "2,3"]), ("mistral", "0", None), ("gpt2", "0,1", None)],
)
@pytest.mark.sampled("device", "kind", "ranks")
def test_greedy_tokens_are_those_of_transformers(device, kind, ranks, stages, tokenizer):
    model, sbp = make_model(kind), GPT2_SPLITS if kind == "gpt2" else None
    where = {"stages": [f"{device}:{x}" for x in stages]} if stages else {"placement": f"{device}:{ranks}"}
    plan = pc.compile_generator(model, tokenizer, cache_length=CACHE, chunk_sizes=[8], sbp=sbp, **where)
    with pc.load_generator(plan) as generator:
        tokens = list(generator.tokens(PROMPT, 20, stop=False))
    assert tokens == greedy(model, tokenizer(PROMPT)["input_ids"], 20, eos_token_id=None)
    assert len(set(tokens)) > 5 and [entry.name for entry in plan.manifest.entries] == ["decode", "prefill"]
    # The caches are split by head, and never move.
    caches = plan.manifest.states.values()
    assert all(cache.sbp.startswith("S(1") for cache in caches if len(cache.layout.placement.ranks) > 1)
    assert not [boxing for boxing in plan.boxings if f"{CACHE}, 8]" in boxing.tensor]


@pytest.mark.parametrize("kind", ["opt", "mixtral"])
def test_models_whose_defaults_have_shapes_that_depend_on_data(kind, tokenizer):
    model, tokens = make_model(kind), [5, 9, 200, 7]
    experts = model.get_experts_implementation()
    plan = pc.compile_generator(model, tokenizer, cache_length=CACHE, chunk_sizes=[])
    assert model.get_experts_implementation() == experts
    with pc.load_generator(plan) as generator:
        assert list(generator.tokens(tokens, 8, stop=False)) == greedy(model, tokens, 8, eos_token_id=None)


def test_prompts_of_every_length_and_in_any_order(generator):
    model, random = make_model("llama"), np.random.default_rng(0)
    text = random.integers(256, size=CACHE)
    for length in random.permutation(CACHE) + 1:
        text[random.integers(CACHE)] = random.integers(256)
        expected = model(torch.tensor(text[None, :length])).logits[0, -1].detach()
        np.testing.assert_allclose(generator.logits(text[:length]), expected, atol=1e-4 * expected.abs().max())
    assert len(list(generator.tokens(text[:-3], stop=False))) == 4


def test_a_model_that_fixes_the_number_of_tokens_gets_entries_of_fixed_sizes(tokenizer):
    """Plans of format 1 have such entries too."""
    model, text = make_model("llama"), list(range(11))
    model.model.embed_tokens.register_forward_hook(lambda module, args, x: torch.stack(list(x[0]))[None])
    plan = pc.compile_generator(model, tokenizer, cache_length=CACHE, chunk_sizes=[4])
    assert [entry.name for entry in plan.manifest.entries] == ["decode", "prefill_4"]
    expected = model(torch.tensor([text])).logits[0, -1].detach()
    with pc.load_generator(plan) as generator:
        np.testing.assert_allclose(generator.logits(text), expected, atol=1e-4 * expected.abs().max())


def test_generation_stops_where_transformers_does(path, tokenizer):
    model, plan, ids = make_model("llama"), pc.Plan.open(path), tokenizer(PROMPT)["input_ids"]
    description = Description.of(plan.manifest)
    assert description.stop_tokens == [256]
    description.stop_tokens = [greedy(model, ids, 9)[-1]]
    description.attach_to(plan.manifest)
    with pc.load_generator(plan) as generator:
        assert list(generator.tokens(PROMPT)) == greedy(model, ids, 20, eos_token_id=description.stop_tokens)[:-1]


def test_the_chat_template_gives_transformers_tokens_and_is_sandboxed(generator, tokenizer, path):
    messages = [{"role": "system", "content": "<é>"}, {"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert generator.encode(messages) == expected
    description = Description.of(pc.Plan.open(path).manifest)
    description.chat_template = "{{ messages.__class__.__mro__ }}"
    with pytest.raises(pc.InputError, match="unsafe"):
        Tokenizer(description).encode_chat(messages)


def test_streamed_pieces_are_whole_characters(generator):
    pieces = list(generator.tokenizer.stream(generator.encode(PROMPT), before=generator.encode("é")))
    assert pieces == list(PROMPT)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("x" * (CACHE + 1), f"{CACHE + 1} tokens, and the plan's cache holds {CACHE}"),
        ("", "empty"),
        ("\udcff", "not valid Unicode"),
        ([1, 257], "out of range"),
        ([1.5], "a prompt is text"),
        ([{"role": "tool", "content": ""}], "no tools"),
    ],
)
def test_a_bad_prompt_is_refused_and_the_generator_stays_usable(generator, prompt, message):
    before = generator.generate(PROMPT, 4)
    with pytest.raises(pc.InputError, match=message):
        generator.generate(prompt, 4)
    assert generator.generate(PROMPT, 4) == before


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 8, 2, 4]),
        ({"temperature": 0.5}, [1, 64, 4, 16]),
        ({"top_k": 3}, [0, 8, 2, 4]),
        ({"top_p": 0.7}, [0, 8, 0, 4]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_its_distribution(options, weights):
    sampling, random, logits = pc.Sampling(**options), np.random.default_rng(0), np.log(np.float32([1, 8, 2, 4]))
    counts = collections.Counter(sampling.pick(logits, random) for _ in range(4000))
    assert set(counts) == set(np.flatnonzero(weights))
    np.testing.assert_allclose([counts[n] / 4000 for n in range(4)], np.divide(weights, sum(weights)), atol=0.025)


@pytest.mark.parametrize("top_p", [1, 0.7])
def test_sampling_from_a_large_vocabulary_inverts_the_running_total(top_p):
    logits = np.random.default_rng(0).normal(0, 3, 3000).astype(np.float32)
    weights = np.exp(logits.astype(np.float64) / 0.8)
    falling = np.sort(weights)[::-1]
    weights[weights < falling[np.searchsorted(falling.cumsum()[:-1], top_p * weights.sum())]] = 0
    expected = np.searchsorted(weights.cumsum(), np.random.default_rng(1).random(200) * weights.sum())
    sampling, random = pc.Sampling(0.8, top_p=top_p), np.random.default_rng(1)
    assert [sampling.pick(logits, random) for _ in range(200)] == expected.tolist()


def test_a_seed_repeats_and_no_seed_does_not(generator):
    def sample(seed):
        return list(generator.tokens(PROMPT, 20, pc.Sampling(2.0, seed=seed), stop=False))

    assert sample(1) == sample(1) != sample(2)
    assert sample(None) != sample(None)


def test_entries_add_no_weights_and_the_cache_is_not_stored(path, tokenizer):
    model, many = make_model("llama"), pc.Plan.open(path)
    one = pc.compile_generator(model, tokenizer, cache_length=CACHE, chunk_sizes=[], placement="cpu:0,1")
    assert (len(one.manifest.entries), len(many.manifest.entries)) == (1, 2)
    assert many.weight_bytes == one.weight_bytes
    assert sorted(x.nbytes for x in many.stored) == sorted(x.nbytes for x in one.stored)
    assert many.manifest.zeroed == set(many.manifest.states) != set()


def test_the_cache_can_be_saved_reset_and_loaded(path, tmp_path):
    step = np.array([[5]]), np.array(8)
    with pc.load(path) as run:
        blank = run(*step)
        run(np.arange(8)[None], np.array(0))
        expected = run(*step)
        run.save_state(tmp_path, weights=False)
        run.reset_state()
        np.testing.assert_equal(run(*step), blank)
        run.load_state(tmp_path)
        np.testing.assert_equal(run(*step), expected)
    assert not np.allclose(blank, expected)


@pytest.mark.parametrize("steps", [2000, pytest.param(10_000, marks=pytest.mark.long)])
def test_memory_is_flat_over_thousands_of_steps(path, steps):
    def resident_after(count):
        for number in range(count // CACHE):
            collections.deque(generator.tokens([number % 256], stop=False), 0)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    with pc.load_generator(path) as generator:
        before = resident_after(500)
        assert resident_after(steps + CACHE) - before < 26 * steps


WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, transformers=None, mlir=None)
from placedc.cli.main import main
sys.exit(main(sys.argv[1:]))
"""


def test_the_command_needs_no_torch_and_runs_under_mpi(path, generator):
    options = ["generate", path, "Hi", "-n", 12, "--temperature", 0.8]
    expected = generator.generate([{"role": "user", "content": "Hi"}], 12, pc.Sampling(0.8, seed=3))
    # The output is read as text, which changes its line endings.
    alone = launch(sys.executable, "-c", WITHOUT_TORCH, *options, "--seed", 3)
    assert alone.stdout.split() == expected.split() != [], alone.stderr
    assert launch(MPIEXEC, "-n", 2, PROGRAMS / "placedc", *options, "--seed", 3, "--mpi").stdout == alone.stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate {plan} Hi --top-p 0", "top_p must be above 0"),
        ("generate {plan} Hi -n -1", "max_tokens must be"),
        ("generate {plan} Hi --raw --system x", "--system needs"),
        ("compile hf:{folder} -o {folder}/x.plan --cache-length 65", "only 64 positions"),
        ("compile hf:{empty} -o {folder}/x.plan", "cannot load"),
        ("compile x.pt2 -o {folder}/x.plan --cache-length 8", "only for hf:"),
    ],
)
def test_mistakes_on_the_command_line(command, message, path, tmp_path, capsys):
    assert main(command.format(plan=path, folder=path.parent, empty=tmp_path).split()) == 1
    assert message in capsys.readouterr().err


def test_what_cannot_generate_is_refused(tokenizer, tmp_path):
    make_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(pc.CompileError, match=r"no vocabulary|AutoTokenizer cannot load"):
        pc.compile_generator(tmp_path)
    with pytest.raises(pc.CompileError, match="no tensor-parallel plan"):
        pc.compile_generator(make_model("gpt2"), tokenizer, placement="cpu:0,1")
    with pytest.raises(pc.CompileError, match="training mode"):
        pc.compile_generator(make_model("gpt2").train(), tokenizer)
    with pytest.raises(pc.CompileError, match="other logits with transformers' static cache"):
        pc.compile_generator(make_model("gpt_neo"), tokenizer)
    with pytest.raises(pc.PlanError, match="does not generate text"):
        pc.load_generator(pc.compile(torch.nn.ReLU(), torch.zeros(1)))


@pytest.mark.long
def test_a_real_chat_model():
    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "What is a compiler?"}]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    plan = pc.compile_generator(model, tokenizer, cache_length=64, chunk_sizes=[], placement="cpu:0,1")
    with pc.load_generator(plan) as generator:
        assert generator.generate(messages, 16) == tokenizer.decode(greedy(model, ids, 16))
