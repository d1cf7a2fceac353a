"""The steps that are measured, by name."""

from dataclasses import replace

from gpu.llama import Llama

_8B = Llama()
_70B = Llama(layers=80, width=8192, heads=64, hidden=28672)
# XLA's time grows with every unrolled layer, and a few show what many do.
_UNROLLED = replace(_8B, layers=6, scanned=False)
_DECODE = replace(_8B, layers=8, scanned=False, decodes=True, fsdp=False, batch=64, length=4096)
_1B = Llama(layers=4, width=2048, heads=16, hidden=8192, vocabulary=32000, scanned=False)
_MIXTURE = replace(_8B, layers=8, experts=8, vocabulary=32000)
_CUDNN = {"uses_cudnn": True, "length": 4096}

CASES = {
    "8B, scanned, FSDP 8": replace(_8B, data=8),
    "8B, scanned, FSDP 8, arguments only": replace(_8B, data=8, constrained=False),
    "8B, scanned, tensor 8": replace(_8B, model=8),
    "8B, scanned, sequence 8": replace(_8B, model=8, sequence_parallel=True),
    "8B, scanned, FSDP 64": replace(_8B, data=64, batch=128),
    "70B, scanned, FSDP 8 x tensor 8": replace(_70B, data=8, model=8, batch=32),
    "70B, scanned, FSDP 8 x sequence 8": replace(
        _70B, data=8, model=8, batch=32, sequence_parallel=True
    ),
    "8B, scanned, cuDNN, FSDP 8, 64 sequences": replace(_8B, data=8, batch=64, **_CUDNN),
    "70B, scanned, cuDNN, FSDP 64, 384 sequences": replace(_70B, data=64, batch=384, **_CUDNN),
    "8 experts, scanned, FSDP 8": replace(_MIXTURE, data=8),
    "1B, unrolled, cuDNN, FSDP 16": replace(_1B, data=16, batch=32, **_CUDNN),
    "6 layers, unrolled, FSDP 8": replace(_UNROLLED, data=8),
    "6 layers, unrolled, FSDP 8, no remat": replace(_UNROLLED, data=8, remat=False),
    "6 layers, unrolled, data 8": replace(_UNROLLED, data=8, fsdp=False, vocabulary=32000),
    "6 layers, unrolled, tensor 8": replace(_UNROLLED, model=8),
    "6 layers, unrolled, FSDP 2 x sequence 4": replace(
        _UNROLLED, data=2, model=4, sequence_parallel=True
    ),
    "6 layers, unrolled, FSDP 8 x tensor 8": replace(_UNROLLED, data=8, model=8, batch=64),
    "Decoding, unrolled, tensor 8": replace(_DECODE, model=8),
    "Decoding, unrolled, data 2 x tensor 4": replace(_DECODE, data=2, model=4),
    "Decoding, scanned, tensor 8": replace(_DECODE, layers=32, scanned=True, model=8),
    "Decoding, scanned, data 4 x tensor 2": replace(
        _DECODE, layers=32, scanned=True, data=4, model=2
    ),
}
