"""laplace-torch, curvlinops and kronfluence, on the weights that `uncertainty.py` trained.

Each has the fastest of the settings that were tried on a CPU. All draw one label for each row in
place of a pass for each class, which barely changes the order of the results.
"""

from __future__ import annotations

import copy
import gc
import json
import os
import tempfile
import warnings
from typing import Any, Callable

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.peer import twice

# Rows in a batch: to fit the factors, to take each row's gradient, and to take its Jacobian.
# Larger batches of the last two are slower, as they outgrow the processor's caches.
_BATCHES = {
    "mlp": (2048, 256, 16),
    "convnet": (2048, 512, 32),
    "large_mlp": (1024, 8, 1),
    "large_convnet": (128, 32, 1),
}
_IN_MEMORY = "/dev/shm" if os.path.isdir("/dev/shm") else None


def _model(weights: list[torch.Tensor]) -> nn.Module:
    layers, channels = [], 1
    for kernel, bias in zip(weights[::2], weights[1::2]):
        if kernel.ndim == 4:
            layer, channels = nn.Conv2d(*kernel.shape[2:], 3, padding=1), len(bias)
            kernel = kernel.permute(3, 2, 0, 1)
            layers += [layer, nn.ReLU(), nn.MaxPool2d(2)]
        else:
            layer, kernel = nn.Linear(*kernel.shape), kernel.T
            if channels:  # Keras flattens with the channels last, and PyTorch with them first.
                kernel, channels = kernel.unflatten(1, (-1, channels)).mT.flatten(1), 0
                layers.append(nn.Flatten())
            layers += [layer, nn.ReLU()]
        layer.load_state_dict({"weight": kernel, "bias": bias})
    return nn.Sequential(*layers[:-1]).eval()


def _problem(arrays: list[np.ndarray]) -> tuple[Any, ...]:
    x, y, test, logits, *weights = map(torch.from_numpy, arrays)
    model, (x, test) = _model(weights), (each.squeeze(3).unsqueeze(1) for each in (x, test))
    torch.testing.assert_close(model(test), logits, rtol=1e-4, atol=1e-4)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    return model, x, y, test


class _Rows(TensorDataset):
    """Gives a batch by one look-up, where a loader would stack its rows one by one."""

    def __getitems__(self, rows: list[int]) -> Any:
        return self[torch.as_tensor(rows)]


def _whole(batch: Any) -> Any:
    return batch


def laplace_torch(request: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    from laplace import KronLaplace
    from laplace.curvature import AsdlGGN, CurvlinopsGGN

    (name, _, _, limit), (model, x, y, test) = json.loads(request), _problem(arrays)
    fitting, _, scoring = _BATCHES[name]
    backend = AsdlGGN if name == "convnet" else CurvlinopsGGN

    def job() -> np.ndarray:
        fitted = KronLaplace(
            model, "classification", backend=backend, backend_kwargs={"stochastic": True}
        )
        fitted.fit(DataLoader(_Rows(x, y), fitting, collate_fn=_whole))
        # Half of its usual steps come within a tenth of the best prior.
        fitted.optimize_prior_precision("glm", prior_structure="scalar", n_steps=50)
        # The public call would turn the logits' variances into probabilities.
        parts = [fitted._glm_predictive_distribution(rows)[1] for rows in test.split(scoring)]
        return np.r_[fitted.prior_precision.item(), torch.cat(parts).diagonal(0, 1, 2).flatten()]

    return lambda: twice(job, limit)


def curvlinops(request: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    """It has the operators but neither job, so `torch.func` supplies each row's gradients."""
    from curvlinops import EKFACLinearOperator, KFACInverseLinearOperator

    (name, job, damping, limit), (model, x, y, test) = json.loads(request), _problem(arrays)
    weights = {key: each.detach() for key, each in model.named_parameters()}
    fitting, gradients, jacobians = _BATCHES[name]
    scoring = jacobians if job == "laplace" else gradients

    def fit() -> Any:
        matrix = EKFACLinearOperator(
            model,
            nn.CrossEntropyLoss(reduction="sum"),
            list(model.parameters()),
            list(zip(x.split(fitting), y.split(fitting))),
            fisher_type="mc",
            check_deterministic=False,
            num_data=len(x),
            num_per_example_loss_terms=1,
        )
        matrix.compute_eigenvalue_correction()
        return matrix

    def forms(matrix: Any, shift: float, derive: Any, *data: torch.Tensor) -> np.ndarray:
        """gᵀ(matrix + shift·I)⁻¹g, for each gradient g that `derive` gives for each row."""
        inverse, found = KFACInverseLinearOperator(matrix, shift, use_exact_damping=True), []
        for rows in zip(*(each.split(scoring) for each in data)):
            slopes = vmap(lambda *row: derive(weights, *row))(*rows)
            columns = [slopes[k].reshape(-1, *w.shape).movedim(0, -1) for k, w in weights.items()]
            pairs = zip(columns, inverse @ columns)
            found.append(sum((a * b).flatten(0, -2).sum(0) for a, b in pairs))
        return torch.cat(found).numpy()

    def logits(weights: Any, row: torch.Tensor) -> torch.Tensor:
        return functional_call(model, weights, row[None])[0]

    def laplace() -> np.ndarray:
        matrix, prior = fit(), 1.0
        layers = matrix.state_dict()["corrected_eigenvalues"].values()
        values = torch.cat([each.flatten() for layer in layers for each in layer.values()])
        squared_norm = sum(each.square().sum() for each in weights.values())
        for _ in range(30):  # MacKay's fixed point of the evidence.
            prior = float((values / (values + prior)).sum() / squared_norm)
        return np.r_[prior, forms(matrix, prior, jacrev(logits), test)]

    def influence() -> np.ndarray:
        slope = grad(lambda weights, row, label: cross_entropy(logits(weights, row), label))
        return forms(fit(), len(x) * damping, slope, x, y)

    return lambda: twice({"laplace": laplace, "influence": influence}[job], limit)


def kronfluence(request: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
    from kronfluence.utils.dataset import DataLoaderKwargs

    (name, _, damping, limit), (model, x, y, _) = json.loads(request), _problem(arrays)
    fitting, scoring, _ = _BATCHES[name]

    class Classification(Task):
        def compute_train_loss(self, batch: Any, model: Any, sample: bool = False) -> Any:
            logits, labels = model(batch[0]), batch[1]
            if sample:
                labels = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
            return cross_entropy(logits, labels, reduction="sum")

        def compute_measurement(self, batch: Any, model: Any) -> Any:
            return self.compute_train_loss(batch, model)

    def job() -> np.ndarray:
        task, rows = Classification(), _Rows(x, y)
        # It can pass its factors on only through files.
        with tempfile.TemporaryDirectory(dir=_IN_MEMORY) as folder:
            prepared = prepare_model(copy.deepcopy(model), task)
            analyzer = Analyzer(
                "digits", prepared, task, cpu=True, disable_tqdm=True, output_dir=folder
            )
            analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=_whole))
            factors = FactorArguments(eigendecomposition_dtype=torch.float32)
            analyzer.fit_covariance_matrices("ekfac", rows, fitting, factor_args=factors)
            analyzer.perform_eigendecomposition("ekfac", factors)
            analyzer.fit_lambda_matrices("ekfac", rows, scoring, factor_args=factors)
            damped = ScoreArguments(damping_factor=damping)
            analyzer.compute_self_scores("self", "ekfac", rows, scoring, score_args=damped)
            return analyzer.load_self_scores("self")["all_modules"].numpy() / len(x)

    gc.freeze()  # It collects garbage at each stage, which would take most of a small job's time.
    return lambda: twice(job, limit)
