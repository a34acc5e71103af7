"""Private parts of Keras and tf.data."""

from __future__ import annotations

from typing import Any, Callable


def keras_layers(model: Any, *, nested: bool = True) -> list[Any]:
    """Itself and those at any depth, or else only those directly inside it."""
    return list(model._flatten_layers(include_self=nested, recursive=nested))


def compiled_losses(model: Any) -> dict[str, Any]:
    """The arguments of `compile` that make up the model's loss."""
    own = vars(model).get("_compile_loss") or vars(model).get("compiled_loss")
    return {"loss": model.loss, "loss_weights": own._user_loss_weights} if own else {}


def keras_mask(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def class_weigher(adapters: Any, class_weight: Any) -> Callable[..., Any]:
    """tf-keras's function from a batch to the same with weights."""
    return adapters._make_class_weight_map_fn(class_weight)


def repeats_for_ever(dataset: Any) -> bool:
    """`cardinality` says "unknown" as soon as a filter follows the repeat."""
    size, kind = dataset.cardinality(), type(dataset).__name__
    if size != -2 or any(
        name in kind for name in ("Take", "Directed", "IgnoreErrors", "Generator")
    ):
        return bool(size == -1)
    sources = [repeats_for_ever(source) for source in dataset._inputs()]
    return bool(sources) and (all(sources) if "Zip" in kind else any(sources))
