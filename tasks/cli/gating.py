"""The `gate.*` settings: what to check before the long work, and after it."""

from collections.abc import Mapping
from pathlib import Path

from omegaconf import DictConfig

from quantlib.files import write_text

from ..engine.experiment import Experiment
from ..reports import baselines, gate
from ..store import Result

FAILED = 3  # the exit status; an error's is 1


def is_on(cfg: DictConfig) -> bool:
    return cfg.gate.max_drop is not None or cfg.gate.baseline is not None


def read_baseline(experiment: Experiment, labels: list[str]) -> baselines.Baseline | None:
    """The one to compare with, if any. Whatever would stop the gate is refused here."""
    options = experiment.cfg.gate
    if options.max_drop is not None and labels == ["fp32"]:
        raise ValueError("gate.max_drop compares with FP32, so it needs a quantized format.")
    if options.baseline is None:
        return None
    path = Path(str(options.baseline)).expanduser()
    if options["update"]:
        if path.exists():
            baselines.read(path)  # so that no other kind of file is replaced
        return None
    baselines.check_data(path, baseline := baselines.read(path), experiment.samples_digest)
    baselines.partners(baseline, labels)
    if labels == ["fp32"] and not experiment.splits.is_labelled:
        raise ValueError("Without labels, fp32 has no score for the gate to check.")
    return baseline


def apply_gate(experiment: Experiment, results: Mapping[str, Result], baseline: baselines.Baseline | None) -> bool:
    """Whether it passed."""
    options, checks = experiment.cfg.gate, list[gate.Check]()
    if options.max_drop is not None:
        checks += gate.against_float(results, options.max_drop)
    if baseline:
        checks += gate.against_baseline(results, baseline, options.max_regression, options.max_error_growth)
    if options["update"]:
        baselines.write(path := Path(str(options.baseline)).expanduser(), results, experiment.samples_digest)
        print(f"\nWrote the baseline {path}.")
    if checks:
        summary = Path(experiment.cfg.output).expanduser() / "gate.md"
        write_text(summary, gate.as_markdown(checks, results))
        print(f"\nSummary: {summary}\n\n{gate.as_text(checks)}")
    return not any(check.has_failed for check in checks)
