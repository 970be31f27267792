from collections.abc import Sequence

class Driver:
    def __init__(
        self,
        cuLaunchKernelEx: int,
        cuCtxPushCurrent_v2: int,
        cuCtxPopCurrent_v2: int,
        cuGetErrorString: int,
    ) -> None: ...

class KernelLaunch:
    def __init__(
        self,
        function: int,
        grid: Sequence[int],
        thread_count: int,
        shared_bytes: int,
        uses_pdl: bool,
        parameters: Sequence[int],
        pointers: Sequence[tuple[int, int]],
    ) -> None: ...

class LaunchList:
    def __init__(self, driver: Driver, context: int, launches: Sequence[KernelLaunch]) -> None: ...
    def run(self, buffer_addresses: Sequence[int], stream: int, /) -> None: ...
