"""Keeps the tactics that flashinfer's autotuner finds among our tables, in its own format."""

import functools
from collections.abc import Callable
from pathlib import Path

import flashinfer
from filelock import FileLock
from flashinfer.autotuner import AutoTuner

from moe_dispatch.backend import Call, Target, Tuning, config_folders


def tune(run: Callable[[Call], None], tuning: Tuning) -> list[Path]:
    with flashinfer.autotune():
        run(tuning.calls[0])  # one call tunes every batch size
    for call in tuning.calls:
        tuning.fastest("tactic", call, {"flashinfer's choice": run})  # it raises if the result is wrong
    path = _path(tuning.folder, tuning.calls[0].problem.target)
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_name(".lock")):
        AutoTuner.get().save_configs(str(path))  # it merges with the file, and replaces it whole
    return [path] if path.is_file() else []


@functools.cache
def load(target: Target, user_folder: str) -> None:
    for folder in reversed(config_folders(user_folder)):  # the last one loaded wins
        if (path := _path(folder, target)).is_file():
            AutoTuner.get().load_configs(str(path))


def _path(folder: Path, target: Target) -> Path:
    """Returns a file for this version and card, since flashinfer neither reads nor replaces another's."""
    name = (target.card or target.architecture).replace(" ", "_")
    return folder / f"flashinfer_{flashinfer.__version__}" / f"{name}.json"
