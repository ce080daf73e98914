"""Each page of the manual runs as it is printed, from top to bottom, and its generated parts are current."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import write_reference
from mlir import ir
from small_gpt import Gpt

import placedc as pc
from compare import Function
from placedc.cli import opt
from placedc.cli.main import main, make_parser
from placedc.codegen.toolchain import llvm_tool
from placedc.frontend.aten import table
from placedc.ir.dialect import new_context, placed
from placedc.plan.hardware import BUILT_IN, Hardware
from placedc.plan.layout_file import LayoutFile
from test_generation import GROUPED, SIZES, make_model, tokenizer  # noqa: F401 (a fixture)
from test_mpi import MPIEXEC

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IDS = torch.arange(32).reshape(8, 4)


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


# What a page takes for granted, made as small as it can be. Each gives names for the page's Python.


def a_saved_plan(request):
    pc.compile(Function(torch.mul), (IDS, IDS), placement="cpu:0,1", sbp={"*": "S(0)"}).save("model.plan")
    np.savez("inputs.npz", IDS, IDS)
    return {}


def a_gpu_and_a_model(request):
    request.getfixturevalue("standin")
    layers = torch.nn.ModuleDict({"fc1": torch.nn.Linear(4, 8), "fc2": torch.nn.Linear(8, 4)})
    model = Function(lambda ids: layers.fc2(layers.fc1(ids.float())))
    model.mlp = layers
    return {"model": model, "ids": IDS}


def a_language_model_under_the_hubs_name(request):
    config = transformers.LlamaConfig(**SIZES | GROUPED | {"num_hidden_layers": 1, "max_position_embeddings": 31})
    for part in (transformers.LlamaForCausalLM(config), request.getfixturevalue("tokenizer")):
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return {}


def a_language_model_and_a_book(request):
    Path("book.txt").write_text("It was a dark and stormy night.")
    return a_language_model_under_the_hubs_name(request)


def a_gguf_file(request):
    Path("SmolLM2-135M-Instruct-Q4_K_M.gguf").symlink_to(ROOT / "test/samples/gguf/mixed.gguf")
    return {}


def a_gpt2(request):
    return {"gpt2": make_model("gpt2"), "ids": IDS, "loader": [IDS] * 2}


def a_model_to_train(request):
    model = Gpt(vocabulary=32, length=4, width=8, heads=2, layers=0)
    return {"model": model, "ids": IDS, "labels": IDS, "loader": [(IDS, IDS)] * 2, "rate_at": lambda step: 1e-3}


GIVEN = {
    "auto-layout.md": a_saved_plan,
    "commands.md": a_language_model_and_a_book,
    "cuda.md": a_gpu_and_a_model,
    "generation.md": a_language_model_under_the_hubs_name,
    "gguf.md": a_gguf_file,
    "large-models.md": a_language_model_under_the_hubs_name,
    "many-hosts.md": a_saved_plan,
    "pipelines.md": a_gpt2,
    "training.md": a_model_to_train,
}


def run_python(code, path, names):
    if "from mpi4py" in code:
        inputs = "import numpy\nids, mask = numpy.load('inputs.npz').values()\n" * Path("inputs.npz").exists()
        path.write_text(inputs + code)
        subprocess.run([MPIEXEC, "-n", "2", sys.executable, path], check=True, timeout=120)
    else:
        path.write_text(code)
        exec(compile(code, path, "exec"), names)


def run_command(words):
    """A command for a cluster is only parsed, and a benchmark or a script only looked for."""
    if words[:4] == ["mpiexec", "-n", "2", "placedc"]:
        subprocess.run([MPIEXEC, "-n", "2", sys.executable, "-m", *words[3:]], check=True, timeout=120)
    elif words[0] in ("mpiexec", "srun") and "placedc" in words:
        make_parser().parse_args(words[words.index("placedc") + 1 :])
    elif words[:2] == ["placedc", "doctor"]:  # it changes how this process would start MPI
        subprocess.run([sys.executable, "-m", *words], check=True, timeout=120)
    elif words[0] == "placedc":
        assert main(words[1:]) == 0
    for word in words:
        assert not word.startswith(("benchmarks/", "examples/", "scripts/")) or (ROOT / word).exists()


def run_lit_test(text, path, names, monkeypatch, capsys):
    flag = re.match(r"// RUN: placedc-opt (--\S+) %s \| FileCheck %s", text)[1]
    path.write_text(text)
    monkeypatch.setattr(opt, "PASSES", (names[flag[2:].replace("-", "_")],))
    capsys.readouterr()
    assert opt.main([flag, str(path)]) == 0
    subprocess.run([llvm_tool("FileCheck"), path], input=capsys.readouterr().out, text=True, check=True)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "_TABLE", dict(table._TABLE))  # a page adds an op
    names = {"__name__": "page", "pc": pc, "torch": torch} if page.name in GIVEN else {"__name__": "page"}
    names |= GIVEN.get(page.name, lambda request: {})(request)
    for number, (language, text) in enumerate(blocks_of(page)):
        path = tmp_path / f"snippet{number}.{'py' if language == 'python' else language}"
        if language == "python":
            capsys.readouterr()
            run_python(text, path, names)
        elif language == "text":  # some of what the last snippet printed
            assert set(text.splitlines()) - {""} <= set(capsys.readouterr().out.splitlines())
        elif language == "toml":
            path.write_text(text)
            assert Hardware.read(path) == BUILT_IN if "[cpu]" in text else LayoutFile.read(path)
        elif language == "mlir" and text.startswith("// RUN"):
            run_lit_test(text, path, names, monkeypatch, capsys)
        elif language == "mlir" and "func.func" in text:  # single ops are quoted from test/lit/syntax.mlir
            ir.Module.parse(text, new_context())
        elif language in ("sh", ""):
            for line in re.findall(r"(?:^|&& )((?:placedc|mpiexec|srun|python) [^&\n]*)", text, re.MULTILINE):
                run_command(shlex.split(line, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_generated_files_are_current():
    stale = [path.name for path, text in write_reference.current_files().items() if path.read_text() != text]
    assert stale == [], "run `make docs`"


def test_the_reference_has_every_op_of_the_built_dialect():
    built = {op.OPERATION_NAME for op in vars(placed).values() if hasattr(op, "OPERATION_NAME")}
    assert set(re.findall(r"^### `(placed\.\w+)`", (ROOT / "docs/dialect.md").read_text(), re.MULTILINE)) == built
