"""Declares the loss and optimizer flags, which `graphc train` shares with the commands that take `--train`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import typing
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

from graphc.cli.flags import number, numbers, pairs

if TYPE_CHECKING:
    from graphc.driver.compiling.train import Train

Schedule = Literal["constant", "cosine", "one-cycle"]


@dataclasses.dataclass(frozen=True)
class TrainingFlags:
    """This holds the values of the loss and optimizer flags, with one field for each flag."""

    loss: Annotated[str, Option(help="cross-entropy, binary-cross-entropy, mse, l1, huber, or an output.")] = (
        "cross-entropy"
    )
    reduction: Annotated[Literal["mean", "sum"], Option(help="How a built-in loss joins the rows.")] = "mean"
    dense_labels: Annotated[bool, Option("--dense-labels", help="Labels weigh all classes, as floats.")] = False
    probabilities: Annotated[bool, Option("--probabilities", help="The model gives probabilities, not logits.")] = False
    class_axis: Annotated[int, Option(help="The output's axis of classes: 1 for [N, C, H, W].")] = -1
    ignore_index: Annotated[int, Option(help="Rows with this label do not count.")] = -100
    optimizer: Annotated[Literal["sgd", "adam", "adamw"], Option(help="With PyTorch's formulas.")] = "sgd"
    lr: Annotated[float | None, Option(help="The learning rate. By default 0.01 for SGD, else 0.001.")] = None
    momentum: Annotated[float, Option(help="For SGD.")] = 0.0
    nesterov: Annotated[bool, Option("--nesterov", help="For SGD with momentum.")] = False
    weight_decay: Annotated[float | None, Option(help="By default 0.01 for AdamW, else 0.")] = None
    no_decay: Annotated[list[str] | None, Option(metavar="PATTERN", help="Keys that weight decay leaves alone.")] = None
    loss_scale: Annotated[float, Option(help="Gradients are divided by this.")] = 1.0
    clip_norm: Annotated[float | None, Option(help="The largest global norm of the gradients.")] = None
    freeze: Annotated[list[str] | None, Option(metavar="PATTERN", help="Keys that stay as they are.")] = None
    trainable: Annotated[list[str] | None, Option(metavar="PATTERN", help="Freeze all keys but these.")] = None
    group_lr: Annotated[list[str] | None, Option(metavar="PATTERN=RATE", help="Another rate for these keys.")] = None
    accumulate: Annotated[int, Option(min=1, help="Batches to an update, which counts them as one batch.")] = 1
    ema: Annotated[float | None, Option(help="Keep a moving average of the parameters, with this decay.")] = None
    label_smoothing: Annotated[float, Option(help="The share of each label that goes to all classes.")] = 0.0
    class_weights: Annotated[str | None, Option(metavar="W,W,...", help="A weight for each class.")] = None

    def if_wanted(self, train: bool, outputs: Collection[str]) -> Train | None:
        """Return the `gc.Train` for these flags if `--train` was given, or else None.

        Without it, a flag that is not at its default is an error. The loss may name one of the model's `outputs`.
        """
        if not train and self != TrainingFlags():
            raise typer.BadParameter("the loss and optimizer flags apply only with --train")
        return self.build(outputs=outputs) if train else None

    def build(
        self, schedule: Schedule = "constant", updates: Callable[[], int] = lambda: 1, outputs: Collection[str] = ()
    ) -> Train:
        """Return the `gc.Train` that these flags describe.

        `updates` returns the length of the schedule. It is called each time a scheduled rate is worked out, and not
        here, so it may read the data. The loss may name one of the model's `outputs`.
        """
        import graphc as gc

        peak = self.lr if self.lr is not None else 0.01 if self.optimizer == "sgd" else 0.001
        common: dict[str, Any] = {
            "no_decay": self.no_decay or (),
            "loss_scale": self.loss_scale,
            "clip_norm": None if self.group_lr else self.clip_norm,
        }
        if self.weight_decay is not None:
            common["weight_decay"] = self.weight_decay
        if self.optimizer == "sgd":
            common |= {"momentum": self.momentum, "nesterov": self.nesterov}
        elif self.momentum or self.nesterov:
            raise typer.BadParameter("--momentum and --nesterov apply only to SGD")
        loss = self.loss if self.loss in outputs else self._built_in_loss()
        for name in "class_axis", "ignore_index", "label_smoothing", "class_weights":
            if not isinstance(loss, gc.CrossEntropy) and getattr(self, name) != getattr(TrainingFlags, name):
                raise typer.BadParameter(f"--{name.replace('_', '-')} applies only to cross-entropy")

        def optimizer(rate: float) -> Any:
            lr = rate if schedule == "constant" else _Rates(schedule, rate, updates)
            return {"sgd": gc.SGD, "adam": gc.Adam, "adamw": gc.AdamW}[self.optimizer](lr, **common)

        groups = {key: optimizer(number(x, "--group-lr")) for key, x in pairs(self.group_lr, "--group-lr").items()}
        return gc.Train(
            loss,
            groups | {"*": groups.get("*", optimizer(peak))} if groups else optimizer(peak),
            self.freeze or (),
            trainable=self.trainable or None,
            accumulate=self.accumulate,
            ema=self.ema,
            clip_norm=self.clip_norm if self.group_lr else None,
        )

    def _built_in_loss(self) -> Any:
        """Return the built-in loss that `--loss` names, or else the name itself, which `gc.compile` then refuses."""
        import graphc as gc

        if self.loss == "cross-entropy":
            return gc.CrossEntropy(
                self.reduction,
                dense=self.dense_labels,
                from_logits=not self.probabilities,
                axis=self.class_axis,
                ignore_index=self.ignore_index,
                label_smoothing=self.label_smoothing,
                weight=numbers(self.class_weights, "--class-weights"),
            )
        if self.probabilities and self.loss == "binary-cross-entropy":
            raise typer.BadParameter("binary-cross-entropy takes logits: leave out the model's last sigmoid")
        kinds = {"binary-cross-entropy": gc.BinaryCrossEntropy, "mse": gc.MSE, "l1": gc.L1, "huber": gc.Huber}
        return kinds[self.loss](self.reduction) if self.loss in kinds else self.loss


@dataclasses.dataclass(frozen=True)
class _Rates:
    """This schedule gives the learning rate for a step.

    One-cycle rises linearly to `peak` over a fifth of the steps, and cosine starts there. Both then fall along a
    cosine.
    """

    schedule: Schedule
    peak: float
    steps: Callable[[], int]

    @property
    def label(self) -> str:
        return f"{self.schedule} with a peak of {self.peak:g}"

    def __call__(self, step: int) -> float:
        steps = self.steps()
        rise = steps // 5 if self.schedule == "one-cycle" else 0
        if step < rise:
            return self.peak * ((step + 1) / rise)
        return self.peak * ((1 + math.cos(math.pi * min(1, (step - rise) / (steps - rise)))) / 2)


def with_training_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one flag for each field of TrainingFlags, and pass them together as `training`."""
    hints = typing.get_type_hints(TrainingFlags, include_extras=True)
    own = inspect.signature(command, eval_str=True).parameters
    parameters = [p for p in own.values() if p.name != "training"]
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters += [
        inspect.Parameter(f.name, kind, default=f.default, annotation=hints[f.name])
        for f in dataclasses.fields(TrainingFlags)
    ]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        training = TrainingFlags(**{name: given.pop(name) for name in hints})
        command(**given, training=training)

    typing.cast(Any, run).__signature__ = inspect.Signature(parameters)
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run
