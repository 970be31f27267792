from collections.abc import Sequence

has_bf16: bool
threaded: bool

class Attention: ...
class Epilogue: ...
class Information: ...

class PyramidLevel:
    def __init__(
        self, sizes: Sequence[int], addresses: Sequence[int], weights: Sequence[int], bf16: bool, /
    ) -> None: ...

class Kernels:
    def contract(
        self,
        groups: int,
        rows: Sequence[int],
        cols: Sequence[int],
        depths: Sequence[Sequence[int]],
        has_addend: bool,
        strides: Sequence[Sequence[int]],
        addresses: Sequence[int],
        epilogue: Epilogue,
        scale: float,
        addend_scale: float,
        bf16: bool,
        threads: int,
        /,
    ) -> None: ...
    def adjacency(
        self,
        rows: int,
        nodes: int,
        depth: int,
        receivers: int,
        senders: int,
        grad: int,
        out: int,
        threads: int,
        /,
    ) -> None: ...
    def attend(self, problem: Attention, workspace: int, threads: int, /) -> None: ...
    def attention_workspace(self, problem: Attention, threads: int, /) -> int: ...
    def run_level(
        self, level: PyramidLevel, partial_grads: Sequence[int], workspace: int, threads: int, /
    ) -> None: ...
    def level_workspace(self, level: PyramidLevel, threads: int, /) -> int: ...
    def level_parts(self, level: PyramidLevel, /) -> int: ...
    def information(self, problem: Information, threads: int, /) -> None: ...
    def saturate(self, rounds: int, threads: int, /) -> float: ...

def instruction_sets() -> dict[str, Kernels]: ...
def advise_huge_pages(address: int, size: int, /) -> None: ...
def advise_reclaimable(address: int, size: int, /) -> None: ...
