"""Continue a prompt with a plan from `placedc compile hf:MODEL`."""

import argparse
import sys

import placedc
from placedc.cli.loading import add_thread_arguments, add_weights_argument
from placedc.cli.run import world_communicator
from placedc.errors import InputError
from placedc.text.generator import Prompt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", help="a file from `placedc compile`")
    parser.add_argument("prompt", help="goes through the model's chat template, if it has one; - reads standard input")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    parser.add_argument(
        "-n", "--max-tokens", type=int, default=256, metavar="N", help="the most to make (default: 256)"
    )
    parser.add_argument("--temperature", type=float, metavar="T", help="sample, in place of the likeliest token")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeat")
    add_weights_argument(parser)
    add_thread_arguments(parser)
    parser.add_argument("--mpi", action="store_true", help="run one rank in each process that mpiexec has started")


def main(arguments: argparse.Namespace) -> int:
    sampling = _sampling(arguments)
    comm = world_communicator() if arguments.mpi else None
    is_first = comm is None or comm.rank == 0
    text = sys.stdin.read() if arguments.prompt == "-" and is_first else arguments.prompt
    text = text if comm is None else comm.bcast(text)
    with placedc.load_generator(
        arguments.plan, weights=arguments.weights, threads=arguments.threads, cpus=arguments.cpus, comm=comm
    ) as model:
        prompt = _prompt(text, arguments, model.tokenizer.has_chat_template)
        for piece in model.stream(prompt, arguments.max_tokens, sampling):
            if is_first:
                print(piece, end="", flush=True)
    if is_first:
        print()
    return 0


def _sampling(arguments: argparse.Namespace) -> placedc.Sampling:
    options = {name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p")}
    given = {name: value for name, value in options.items() if value is not None}
    return placedc.Sampling(**given or {"temperature": 0}, seed=arguments.seed)


def _prompt(text: str, arguments: argparse.Namespace, has_template: bool) -> Prompt:
    if has_template and not arguments.raw:
        roles = [("system", arguments.system), ("user", text)]
        return [{"role": role, "content": content} for role, content in roles if content is not None]
    if arguments.system is not None:
        raise InputError("--system needs a model with a chat template, and no --raw")
    return text
