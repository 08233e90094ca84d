"""The validator's output, laid out as PyTorch's validator lays out its own."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from torchparity.sharding.results import VERDICTS, Counterexample, Method, OperatorResult, Options, RuleResult

_WIDTH = 70
_MOST_NAMED = 24
_ONLY_THE_RULES = "its handler; use `torchparity check dtensor`"
_HEADINGS = {
    "correct": "Correct (has rule and it held on every sample)",
    "incorrect": "Incorrect (has rule but ground truth invalid)",
    "missing": "Possibly missing (valid in ground truth but no DTensor rule)",
}
_METHODS = {
    Method.RULE: "rule (register_prop_rule)",
    Method.OP_STRATEGY: "op_strategy (register_op_strategy)",
    Method.SINGLE_DIM_STRATEGY: "single_dim_strategy",
    Method.HANDLER: "handler (no rule describes it)",
}


def print_heading(ops: Sequence[str], options: Options) -> None:
    click.echo(f"Testing ops: {', '.join(ops) if len(ops) <= _MOST_NAMED else f'{len(ops):,} overloads'}")
    if options.incorrect_only:
        click.echo("Mode: incorrect-only (fast)")
    dtypes, sizes = ", ".join(options.dtypes) or "several", ", ".join(map(str, options.world_sizes))
    click.echo(f"Device: {options.device}, Dtype: {dtypes}, World size: {sizes}")


def print_operator(result: OperatorResult, number: int, total: int) -> None:
    click.echo(f"\n[{number}/{total}] " + "\n".join(_operator_lines(result)))


def _operator_lines(result: OperatorResult) -> Iterator[str]:
    if result.not_compared:
        yield f"{result.op}: not compared: {result.not_compared}"
    else:
        yield f"{result.op}: {result.samples} samples, rules by {result.method}"
        yield "-" * _WIDTH
        yield from (f"Skipped {count} of its samples: {reason}" for reason, count in result.skipped.most_common(3))
    if result.note:
        yield result.note
    for verdict in VERDICTS:
        if rules := result.with_verdict(verdict):
            yield _HEADINGS[verdict]
            for rule in sorted(rules, key=lambda rule: rule.condition is not None):
                yield from _rule_lines(rule)
    if result.untested_rules:
        yield "Not tested (ranks cannot be simulated for these placements, or a failure did not come back)"
        yield from (f"    {rule}" for rule in result.untested_rules)


def _rule_lines(rule: RuleResult) -> Iterator[str]:
    if rule.counterexample:
        sizes = f"{'sizes' if len(rule.world_sizes) > 1 else 'size'} {', '.join(map(str, rule.world_sizes))}"
        yield f"    {rule.rule}"
        yield f"      fails at world {sizes}" + (f"; holds with: {rule.condition}" if rule.condition else "")
        yield from (f"      {line}" for line in _counterexample_lines(rule.counterexample))
    else:
        yield f"    {rule.rule}" + (f"    [{rule.condition}]" if rule.condition else "")
    yield from (f"      Repro: {call}" for call in rule.repros)
    if rule.repros and rule.samples > len(rule.repros):
        yield f"      ... and {rule.samples - len(rule.repros)} more"


def _counterexample_lines(example: Counterexample) -> Iterator[str]:
    def named(tensors: dict[str, str]) -> str:
        return ", ".join(f"{name} = {values}" for name, values in tensors.items())

    def listed(tensors: Sequence[str | None]) -> str:
        return ", ".join(values or "(the ranks disagree)" for values in tensors)

    yield f"{example.call}: {example.problem}"
    yield f"  whole     {named(example.inputs)}"
    for number, rank in enumerate(example.ranks):
        ending = f"  raises  {rank.error}" if rank.error else f"  ->  {listed(rank.outputs)}" if rank.outputs else ""
        yield f"  rank {number}    {named(rank.inputs)}{ending}"
    if example.combined:
        yield f"  combined  {listed(example.combined)}"
    yield f"  expected  {listed(example.expected)}"


def print_summary(results: list[OperatorResult], out: Path) -> None:
    compared = [result for result in results if not result.not_compared]
    others = [result for result in results if result.not_compared or result.has_handler]
    click.echo(f"\n{'=' * _WIDTH}\nSummary\n{'=' * _WIDTH}")
    if compared:
        width = max(len(result.op) for result in compared)

        def row(name: str, ops: list[OperatorResult]) -> str:
            correct, incorrect, missing = (sum(len(op.with_verdict(verdict)) for op in ops) for verdict in VERDICTS)
            seconds = sum(op.seconds for op in ops)
            return f"{name:<{width}}  {correct:>7}  {incorrect:>9}  {missing:>7}  {seconds:>6.1f}s"

        header = f"{'Op':<{width}}  Correct  Incorrect  Missing    Time"
        rule = "-" * len(header)
        click.echo("\n".join([header, rule, *(row(r.op, [r]) for r in compared), rule, row("Total", compared)]))
    if others:
        click.echo("\nNot compared" if compared else "Not compared")
        click.echo("\n".join(f"  {result.op}: {result.not_compared or _ONLY_THE_RULES}" for result in others))
    click.echo(f"\nThese verdicts come from testing, not proof. Details are in {out / 'results.json'}.")


def print_registry(methods: dict[str, Method], full: bool) -> None:
    by_method = {method: [op for op in methods if methods[op] is method] for method in Method}
    click.echo(f"{'=' * _WIDTH}\nDTensor operator registration report\n{'=' * _WIDTH}\n\nDirectly registered:")
    for method, label in _METHODS.items():
        click.echo(f"  {label + ':':<38}{len(by_method[method]):>4}")
    click.echo(f"  {'total:':<38}{sum(len(by_method[method]) for method in _METHODS):>4}")
    click.echo(f"\nDecomposition table (not directly registered): {len(by_method[Method.DECOMPOSITION])}")
    click.echo("An overload that is registered in several ways counts under the one that DTensor uses.")
    for method, ops in by_method.items() if full else ():
        click.echo("\n".join([f"\n{method} ({len(ops)}):", *(f"  {op}" for op in ops)]))
