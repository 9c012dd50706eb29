"""Runs a program's file with real Triton: compiled on a GPU, or in the interpreter."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from floats.programs import Program
from floats.search import Kernel
from floats.sources import source


def written(program: Program, folder: Path) -> Path:
    (path := folder / f"program_{program.seed}.py").write_text(source(program))
    return path


def loaded(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def on_arrays(function: object, program: Program, device: str) -> Kernel:
    """The candidates are the rows, or the tiles, of one call."""

    def call(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        tensors = [torch.tensor(array).to(device, getattr(torch, program.dtype)) for array in inputs.values()]
        if program.layout == "tile":
            return function(*tensors).float().cpu().numpy()
        return function(*(tensor[:, 0] for tensor in tensors))[:, None].float().cpu().numpy()

    return call
