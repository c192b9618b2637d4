"""Gives the NVFP4 ops plain tensors for arguments and results, as the table's rows need."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

OPS = ("nvfp4_global_scale", "quantize_nvfp4", "relu2_quantize_nvfp4", "dequantize_nvfp4", "nvfp4_linear")


def on_tensors(module: ModuleType, name: str) -> Callable[..., Any]:
    """The op `name` of `module`. That module quantises the arguments which must come quantised."""
    op = getattr(module, name)

    def run(**arguments: Any) -> Any:
        how = {"implementation": arguments.pop("implementation")} if "implementation" in arguments else {}
        for argument in arguments.keys() & {"array", "weight"}:
            arguments[argument] = module.quantize_nvfp4(arguments[argument], **how)
        result = op(**arguments, **({} if name in ("nvfp4_global_scale", "dequantize_nvfp4") else how))
        return (result.data, result.scales, result.global_scale) if isinstance(result, module.Nvfp4Array) else result

    return run
