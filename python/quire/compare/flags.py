"""The command line. It imports no framework, so that --help and mistakes are answered at once."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def _number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\s*[0-9]{1,12}\s*", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def _numbers(least: int, most: int) -> Callable[[str], list[int]]:
    return lambda text: sorted(set(map(_number(least, most), text.split(","))))


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a regular expression: {error}"
        ) from error


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def _folder(text: str) -> str:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder that exists")
    return text


_MAX_LENGTH = 1 << 20
_MAX_COUNT = 4096


class _StudyFlags:
    """One study's flags. Some have a smaller default under --quick."""

    def __init__(self, studies: Any, name: str, summary: str) -> None:
        self.parser = studies.add_parser(name, help=summary, description=summary)
        self._defaults: dict[str, tuple[str, str, Callable[[str], Any]]] = {}
        self.parser.set_defaults(study_flags=self)
        add = self.parser.add_argument
        add("--quick", action="store_true", help="small sizes, to try the study; not for figures")
        add("--json", metavar="FILE", help="also write the results here; - is standard output")
        if name == "vllm":
            return
        if name == "cpu":
            self.parser.set_defaults(device="cpu")
        else:
            add("--device", default="auto", help="cpu, cuda, cuda:N or auto (default)")
        add("--threads", type=_number(1, 1024), metavar="N", help="on a CPU (default: PyTorch's)")
        add("--rivals", metavar="A,B", help="time only these beside Quire (default: all)")
        rounds = "9" if name == "steps" else "7"
        self.size("--rounds", _number(1, 1000), rounds, "3", "timed rounds of each implementation")

    def size(
        self, flag: str, parse: Callable[[str], Any], full: str, quick: str, what: str
    ) -> None:
        defaults = f"default: {full}" + ("" if quick == full else f", or {quick} with --quick")
        action = self.parser.add_argument(
            flag, type=parse, metavar="N", help=f"{what} ({defaults})"
        )
        self._defaults[action.dest] = full, quick, parse

    def dtype(self, *choices: str) -> None:
        self.parser.add_argument("--dtype", choices=choices, default="bf16", help="(default: bf16)")

    def selection(self, of_suites: str) -> None:
        add = self.parser.add_argument
        add(
            "--suite",
            action="extend",
            type=lambda text: text.split(","),
            default=[],
            metavar="NAME",
            help=of_suites,
        )
        add("--filter", type=_pattern, default="", metavar="REGEX", help="only matching cases")

    def fill_defaults(self, flags: argparse.Namespace) -> None:
        for name, (full, quick, parse) in self._defaults.items():
            if getattr(flags, name) is None:
                setattr(flags, name, parse(quick if flags.quick else full))


def _declare(studies: Any) -> None:
    count, length = _number(1, _MAX_COUNT), _number(1, _MAX_LENGTH)
    lengths = _numbers(1, _MAX_LENGTH)

    study = _StudyFlags(studies, "varlen", "causal self-attention over sampled lengths")
    study.size("--batch", count, "8", "3", "sequences")
    study.size("--heads", count, "32", "4", "heads")
    study.size("--dim", count, "128", "64", "values in a head")
    study.size("--min-length", length, "128", "16", "the shortest possible sequence")
    study.size("--max-length", length, "2048", "128", "the longest possible sequence")
    study.size("--seed", _number(0, 2**32 - 1), "42", "42", "NumPy's seed for the lengths")
    study.dtype("bf16", "fp16", "fp32")

    study = _StudyFlags(studies, "mla-decode", "absorbed MLA through dense_decode_fwd")
    study.dtype("bf16", "fp16")
    add = study.parser.add_argument
    add(
        "--check",
        action="store_true",
        help="also require an error under 0.02, and check peaked scores",
    )
    add("--no-baseline", action="store_true", help="leave out eager PyTorch")

    study = _StudyFlags(studies, "mla-prefill", "192/128 prefill through flash_attn_func")
    study.size("--lengths", lengths, "512,1024,2048", "64,128", "tokens")
    study.dtype("bf16", "fp16")

    study = _StudyFlags(studies, "roofline", "MHA and MLA decode by length and query block")
    study.size("--mha-heads", _numbers(0, _MAX_COUNT), "128", "8", "head counts of MHA, or 0")
    study.size("--mla-heads", _numbers(0, _MAX_COUNT), "16,128", "16", "head counts of MLA, or 0")
    study.size("--lengths", lengths, "512,2048,8192,32768", "256", "keys")
    study.size("--blocks", _numbers(1, _MAX_COUNT), "1,2,4,8,16,32,64", "1,4", "query tokens")

    study = _StudyFlags(studies, "suites", "the built-in suites against kernel libraries")
    study.selection("repeatable; `scored` is all those with recorded peers (default: all)")

    study = _StudyFlags(studies, "steps", "a model's steps, timed between its matrix products")
    study.selection("repeatable (default: all)")

    study = _StudyFlags(studies, "sparse", "selected attention against FlashMLA, and top_keys")
    study.selection("repeatable (default: all)")

    _StudyFlags(studies, "cpu", "decode and prefill on the CPU, in bf16 and fp32")


def _declare_vllm(studies: Any) -> None:
    study = _StudyFlags(studies, "vllm", "tokens a second in vLLM, against its own backends")
    add = study.parser.add_argument
    add("--model", help="a name, a folder, or a config.json, which gets seeded weights")
    add("--rivals", default="auto", metavar="A,B", help="vLLM's backends (default: its own choice)")
    add("--filter", type=_pattern, default="", metavar="REGEX", help="only matching loads")
    add("--trace", metavar="FILE", help="adds the load `trace`, from Mooncake's JSON lines")
    study.size("--limit", _number(1, 100_000), "100", "100", "requests read from the trace")
    study.size("--rounds", _number(1, 1000), "3", "1", "timed rounds of each load")
    add(
        "--together",
        type=_number(1, 1 << 20),
        metavar="GIB",
        help="run the engines side by side, with caches of this size, and alternate their rounds",
    )
    add("--engine-args", type=_json_object, default={}, metavar="JSON", help="for vllm.LLM")
    add("--logs", type=_folder, metavar="FOLDER", help="keep each engine's log here")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m quire.compare",
        description="Checks and times Quire beside other implementations, in one run.",
        epilog="The exit status is 1 if Quire failed a case, and 2 for a bad argument.",
    )
    studies = parser.add_subparsers(dest="study", required=True, metavar="STUDY")
    _declare(studies)
    _declare_vllm(studies)
    flags = parser.parse_args(arguments)
    vars(flags).pop("study_flags").fill_defaults(flags)
    return flags
