"""The training loop. It never reads the test span."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .baselines import VariableLosses, divide_by_counts
from .errors import ForecastError
from .optimizer import Optimizer, rate_at
from .options import Options
from .replay import Replayed
from .windows import Network, Windows

if TYPE_CHECKING:
    from lightning_fabric import Fabric

STEPS_BETWEEN_CHECKS = 50  # of the loss; each makes a GPU wait


class Epoch(NamedTuple):
    number: int
    train_loss: float
    validation_loss: float | None  # a refit has none
    is_best: bool
    seconds: float


class Checkpoint(NamedTuple):
    """All that training needs to go on. Its random state is the seed and the epoch's number."""

    epochs: list[Epoch]
    best: dict[str, Tensor]  # the weights to forecast with
    last: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    best_loss: float | None = None
    loss_scale: dict[str, float] | None = None  # of fp16
    variable_losses: VariableLosses | None = None  # of the `best` weights

    @staticmethod
    def initial(network: nn.Module) -> "Checkpoint":
        weights = _copied(network.state_dict())
        return Checkpoint([], weights, weights, {})

    def is_finished(self, options: Options) -> bool:
        best = max((epoch.number for epoch in self.epochs if epoch.is_best), default=0)
        return len(self.epochs) >= min(options.epochs, best + options.patience)


def _copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}


@contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Leaves the caller's random state as it was."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
        generators = [torch.cuda.default_generators[gpu.index] for gpu in gpus]
        for generator in (torch.default_generator, *generators):
            generator.manual_seed(seed)
        yield


class Trainer:
    """Every process makes the same batches and takes its share, so their number changes nothing."""

    def __init__(
        self,
        fabric: "Fabric",
        network: nn.Module,
        windows: Windows,
        origins: dict[str, range],
        shared_unit: bool,
        options: Options,
    ) -> None:
        self.fabric, self.network, self.windows = fabric, network, windows
        self.origins, self.options = origins, options
        self.power = options.loss_power
        # Gradients have the size of a standardised loss, so clipping ignores the data's unit.
        weights = windows.deviation if shared_unit else torch.ones_like(windows.deviation)
        weights = weights.masked_fill(windows.is_masked, torch.nan)
        self.weights = (weights / weights.nanmean(dim=0)).nan_to_num().float()
        self.unit = (
            float(weights.nanmean().nan_to_num(1)) ** self.power if windows.outputs == 1 else 1.0
        )
        self.present = (~windows.labels.isnan()).sum(dim=(1, 2))  # by row

        self.optimizer = Optimizer(network, options, windows.device)
        self.wrapped = fabric.setup_module(network)
        self.wrapped_optimizer: Any = fabric.setup_optimizers(self.optimizer)
        self.loss_scaler = getattr(fabric.strategy.precision, "scaler", None)
        # The loss scaler reads back to the host, and so may DistributedDataParallel.
        can_replay = (
            windows.device.type == "cuda" and fabric.world_size == 1 and not self.loss_scaler
        )
        self.step: Callable[..., Tensor] = self._step
        if options.cuda_graph and can_replay:
            self.step = Replayed(self._step, windows.device)

    def epochs(
        self, state: Checkpoint, is_warm: bool, on_step: Callable[[int, int], None]
    ) -> Generator[Checkpoint, None, None]:
        """However it ends, the network is left with its best weights.

        If it `is_warm`, the weights that it came with are a candidate too.
        """
        done = self.fabric.all_gather(torch.tensor(len(state.epochs)))
        if torch.as_tensor(done).unique().numel() > 1:
            raise ForecastError("the machines see different runs; put --out on a shared disk")
        self.network.load_state_dict(state.last)
        self.optimizer.restore(state.optimizer)
        if self.loss_scaler and state.loss_scale:
            self.loss_scaler.load_state_dict(state.loss_scale)
        if is_warm and not state.epochs and "validation" in self.origins:
            best_loss, variable_losses = self._validate(0)
            state = state._replace(best_loss=best_loss, variable_losses=variable_losses)
        try:
            while not state.is_finished(self.options):
                number, start = len(state.epochs) + 1, time.perf_counter()
                with seeded(
                    self.windows.device, self.options.seed, number, self.fabric.global_rank
                ):
                    train_loss = self._train(number, on_step)
                    loss, variable_losses = self._validate(number)
                is_best = loss is None or state.best_loss is None or loss < state.best_loss
                epoch = Epoch(number, train_loss, loss, is_best, time.perf_counter() - start)
                state = state._replace(
                    epochs=[*state.epochs, epoch],
                    last=_copied(self.network.state_dict()),
                    optimizer=_copied(self.optimizer.tensors()),
                    loss_scale=self.loss_scaler and self.loss_scaler.state_dict(),
                )
                if is_best:
                    state = state._replace(
                        best=state.last,
                        best_loss=loss,
                        variable_losses=variable_losses or state.variable_losses,
                    )
                yield state
        finally:
            self.network.load_state_dict(state.best)
            self.network.eval().zero_grad()

    def _train(self, number: int, on_step: Callable[[int, int], None]) -> float:
        options, windows, origins = self.options, self.windows, self.origins["train"]
        rank, world = self.fabric.global_rank, self.fabric.world_size
        random = np.random.default_rng([options.seed, number])
        # Each epoch begins one row later, or a stride would see the same times of day for ever.
        stride = min(options.stride, len(origins))
        chosen = origins[(number - 1) % stride :: stride][: len(origins) // stride]
        order = torch.from_numpy(random.permutation(chosen)).to(windows.device)
        noise = torch.Generator(windows.device).manual_seed(int(random.integers(2**32)))
        # Equal batches, because a last one of a few windows would take a full-sized step.
        batches = order.tensor_split(math.ceil(len(order) / options.batch_size))
        steps = options.epochs * len(batches)
        totals = torch.zeros(2, dtype=torch.float64, device=windows.device)
        self.wrapped.train()
        for step, batch in enumerate(batches, (number - 1) * len(batches)):
            # Sensors drift. Shifting a series' whole window keeps its level from being learned.
            shift = windows.filled.new_empty(len(batch), 1, *windows.filled.shape[1:])
            shift.normal_(std=options.level_noise, generator=noise)
            # A process with no window of its own must still join in, so it takes one at weight 0.
            has_share = rank < len(batch)
            share = slice(rank * has_share, None, world)
            factor = world * has_share / windows.ahead(self.present, batch).sum().clamp(min=1)
            self.optimizer.set_rate(rate_at(step, steps, options))
            totals += has_share * self.step(batch[share], shift[share], factor)
            if step % STEPS_BETWEEN_CHECKS == 0:
                self._require_finite(float(totals[0]), number)
            on_step(step + 1, steps)
        return self._compute_mean_loss(self._sum_over_ranks(totals), number)

    def _step(self, origins: Tensor, shift: Tensor, factor: Tensor) -> Tensor:
        self.network.zero_grad()
        totals = self._sum_loss(*self._compute_errors(self.wrapped, origins, shift))
        self.fabric.backward(totals[0] * factor)
        if limit := self.options.clip_norm:
            self.fabric.clip_gradients(
                self.wrapped, self.wrapped_optimizer, max_norm=limit, error_if_nonfinite=False
            )
        self.wrapped_optimizer.step()
        return totals.detach()

    def _compute_errors(
        self, network: Network, origins: Tensor, shift: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the standardized absolute errors, and the mask of the labels that are present."""
        labels = self.windows.ahead(self.windows.labels, origins)
        if shift is not None:
            labels = labels + self.windows.of_targets(shift)
        forecast = self.windows.run(network, origins, 0 if shift is None else shift)
        is_present = ~labels.isnan()
        return (forecast - labels.nan_to_num()).abs() * is_present, is_present

    def _sum_loss(self, errors: Tensor, is_present: Tensor) -> Tensor:
        """Return [the sum of the weighted errors to the loss's power, the label count]."""
        return torch.stack([(errors * self.weights).pow(self.power).sum(), is_present.sum()])

    @torch.no_grad()
    def _validate(self, number: int) -> tuple[float | None, VariableLosses | None]:
        """Return the validation loss, overall and by variable. A refit has neither."""
        if "validation" not in self.origins:
            return None, None
        self.network.eval()
        totals = self.windows.mean.new_zeros(2)
        by_variable = self.windows.mean.new_zeros(2, *self.windows.mean.shape)
        batches = self.windows.batches(self.origins["validation"], self.options.batch_size)
        for batch in batches[self.fabric.global_rank :: self.fabric.world_size]:
            errors, is_present = self._compute_errors(self.network, batch)
            totals += self._sum_loss(errors, is_present)
            by_variable[0] += (errors * self.windows.deviation).pow(self.power).sum(dim=(0, 1))
            by_variable[1] += is_present.sum(dim=(0, 1))
        loss = self._compute_mean_loss(self._sum_over_ranks(totals), number)
        return loss, divide_by_counts(*self._sum_over_ranks(by_variable.flatten(1)))

    def _sum_over_ranks(self, tensor: Tensor) -> np.ndarray:
        return torch.as_tensor(self.fabric.all_reduce(tensor, reduce_op="sum")).cpu().numpy()

    def _compute_mean_loss(self, totals: np.ndarray, number: int) -> float:
        total, count = totals.tolist()
        self._require_finite(total, number)
        return self.unit * total / max(count, 1)

    @staticmethod
    def _require_finite(loss: float, number: int) -> None:
        if not math.isfinite(loss):
            kept = "; the best model so far is kept" * (number > 1)
            raise ForecastError(
                f"the loss is not finite in epoch {number}; lower --learning-rate, use --precision "
                f"float32, and check the data for extreme values{kept}"
            )
